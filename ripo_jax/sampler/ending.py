"""Where an answer ends."""

from collections.abc import Sequence
from typing import Literal

from ripo_jax.sampler.drafts import Draft

Fate = Literal["running", "parked", "ended"]


class Ending:
    """Ends an answer at a stop token or at its limit. A subclass may also park one, add tokens and let it go on."""

    def __init__(self, stop_ids: Sequence[int]) -> None:
        self._stop_ids = stop_ids

    def advance(self, draft: Draft, new: int) -> Fate:
        """What becomes of an answer whose last `new` tokens have just been drawn."""
        draft.finished = draft.tokens[-1] in self._stop_ids
        return "ended" if draft.finished or len(draft.tokens) == draft.limit else "running"

    def unparked(self, wait: bool) -> list[tuple[Draft, Fate]]:
        """The parked answers that need wait no longer. With `wait`, the first is given a moment."""
        return []
