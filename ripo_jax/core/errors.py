"""The error for mistakes that a user can mend, and the request to stop."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""


class Stuck(UserError):
    """Training itself cannot go on, though nothing is wrong with the files or the machines."""


class Stopped(Exception):
    """A signal, whose number is the argument, asked the run to end."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`."""
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"Unknown {kind} {name!r}.{hint}\nKnown: {', '.join(known)}.")


@contextlib.contextmanager
def blamed_on(path: Path, hint: str = "") -> Iterator[None]:
    """Turns an exception from running a user's Python file into a `UserError` that names the line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        cause = str(error).partition("\n")[0]
        raise UserError(f"{place}: {type(error).__name__}: {cause}\n{hint}".rstrip()) from error
