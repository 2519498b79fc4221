"""The papers' claims, as tests of this setting's measures.

Runs are too short for entropy to collapse or explode as in the papers, so claims of that are tested by their direction.
"""

import math
from typing import NamedTuple

from study.effects import Measure, entropy_kept, fall, gain, hard, hard_less_easy, points, points_at_64, reach, spike

_LEVEL = (90, 110)  # percent of the first step's entropy
_LOST = 20  # percent of the accuracy; RIPO's collapsed runs lost a third


class Test(NamedTuple):
    """One part of a claim: `method`'s measure, less that of `less`, lies between `above` and `below`."""

    what: str
    measure: Measure
    method: str
    less: str | None = None
    above: float = 0
    below: float = math.inf
    relative: bool = False  # whether the difference is in percent of `method`'s mean


def _beats(method: str, *others: str) -> list[Test]:
    return [Test("Accuracy", points, method, other) for other in others]


def _keeps_more(method: str, other: str) -> Test:
    return Test("Entropy kept", entropy_kept, method, other)


def _collapses(equal: str, unequal: str) -> Test:
    return Test("Accuracy, in % of the first", points, equal, unequal, _LOST, relative=True)


CLAIMS: dict[str, list[Test]] = {
    "R2. RIPO beats its seven baselines": _beats(
        "ripo", "ripo fixed", "grpo", "dapo", "gspo", "gmpo", "dcpo", "gppo", "clip_cov"
    ),
    "R3. It keeps more entropy than GRPO, with fewer spikes": [
        _keeps_more("ripo", "ripo fixed"),
        Test("Spike", spike, "ripo fixed", "ripo"),
    ],
    "R4. Its lead grows with k": [
        Test("pass@64", points_at_64, "ripo", "ripo fixed"),
        Test("pass@64 less accuracy", reach, "ripo", "ripo fixed"),
    ],
    "R5. Equal δ work, and a δ_high well below δ_low collapses": [
        *(Test("Gain", gain, method) for method in ("ripo 0.02/0.02", "ripo", "ripo 0.08/0.08")),
        _collapses("ripo", "ripo 0.05/0.02"),
        _collapses("ripo 0.08/0.08", "ripo 0.08/0.04"),
        _collapses("ripo 0.08/0.08", "ripo 0.08/0.02"),
    ],
    "R6. Its clip helps PPO": _beats("ppo ripo", "ppo", "ppo dapo", "ppo dcpo"),
    "D2. DisCO beats the GRPO family": _beats("disco", "grpo", "grpo_er", "dr_grpo", "dapo static", "trpa"),
    "D3. DisCO's entropy stays level, above GRPO's and below DAPO's": [
        Test("Entropy kept", entropy_kept, "disco", None, *_LEVEL),
        _keeps_more("disco", "grpo"),
        _keeps_more("dapo static", "disco"),
    ],
    "D4. DRO helps, and most on hard questions": [
        Test("Levels 3 and 4", hard, "disco", "disco mean"),
        Test("Levels 3 and 4, less 1 and 2", hard_less_easy, "disco", "disco mean"),
    ],
    "D5. Clipping the score leaves less entropy (0.2) or more (0.28), and costs accuracy": [
        _keeps_more("disco_b ratio", "disco_b clip 0.2"),
        _keeps_more("disco_b clip 0.28", "disco_b ratio"),
        *_beats("disco_b ratio", "disco_b clip 0.2", "disco_b clip 0.28"),
    ],
    "D6. The constraint beats a KL regulariser, which turns unstable": [
        *_beats("disco_b ratio", "disco_b regulariser"),
        Test("Fall", fall, "disco_b regulariser", "disco_b ratio"),
    ],
}
RIVALS = ("disco", "disco_b ratio", "dapo static")  # of RIPO, beyond its paper's
NEWER = {"ripo kl": ["ripo"], "cispo": ["grpo", "ripo"], "dppo": ["grpo", "ripo"]}
PARENTS = {"disco graded": ["disco"], "disco radius": ["disco"], "ripo_disco": ["ripo", "disco_b ratio"]}
