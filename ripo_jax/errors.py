"""The error for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"Unknown {kind} {name!r}.{hint}\nKnown: {', '.join(known)}.")
