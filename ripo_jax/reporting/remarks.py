"""What a reader of a run's numbers must know, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from ripo_jax.reporting import stalls
from ripo_jax.storage import changes


def on_run(record: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    shared = record.get("shared_with_training", {}).items()
    overlap = [f"{name} shares {count} of its problems with the training set." for name, count in shared if count]
    return [*changes.sentences(record.get("changes", ())), *stalls.notes(metrics), *overlap]
