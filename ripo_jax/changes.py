"""What a run's record says of its reward, tool and objective, and of the steps at which they were changed."""

from collections.abc import Iterable, Mapping
from typing import Any

from ripo_jax import own_code
from ripo_jax.errors import UserError

Record = Mapping[str, Any]
Change = dict[str, Any]  # the last `step` before it, `what` changed, and what the record held `before`

_FACTS = {
    "reward": ("reward_source", "reward_imports"),
    "tool": ("tool_fingerprint", "tool_source", "tool_imports"),
    "objective": ("objective_source", "objective_imports"),
}


def facts(part: str, version: own_code.Version | None) -> dict[str, Any]:
    """The record's entries for the reward, the tool or the objective. A built-in one has no version."""
    return {f"{part}_source": version and version.source, f"{part}_imports": version.imports if version else {}}


def edited(record: Record, now: Record) -> list[str]:
    """The parts that differ. What one of the two does not hold is not compared."""
    shared = record.keys() & now.keys()
    return [part for part, keys in _FACTS.items() if any(record[key] != now[key] for key in shared & set(keys))]


def refusal(part: str, record: Record, now: Record, run: object) -> UserError:
    old, new = record.get(f"{part}_imports"), now[f"{part}_imports"]
    modules = [] if old is None else sorted(name for name in old | new if old.get(name) != new.get(name))
    what = f"The {part}'s {'file' if now[f'{part}_source'] else 'corpus'}"
    if modules and record[f"{part}_source"] == now[f"{part}_source"]:
        what = f"The module {modules[0]}, which the {part} imports,"
    return UserError(
        f"{what} has changed since the run in {run} used it. Its config.json has the earlier code.\n"
        "Undo the change, choose a new --workdir, or go on with the new version by adding --accept-changes."
    )


def up_to(step: int, record: Record, now: Record) -> list[Change]:
    """The changes of a run that goes on after `step` with what `now` says."""
    parts = edited(record, now)
    task = record.get("config", {}).get("task", {})
    if record.get("reward_source") and task.get("require_think") and "reward_imports" not in record:
        parts.append("reward")  # such a run gave its reward the whole response
    earlier = [change | {"step": min(change["step"], step)} for change in record.get("changes", ())]
    return earlier + [
        {"step": step, "what": part, "before": {key: record.get(key) for key in _FACTS[part]}}
        for part in dict.fromkeys(parts)
    ]


def sentences(changes: Iterable[Change]) -> list[str]:
    return [
        f"Some metrics up to step {change['step']} were lost."
        if change["what"] == "metrics"
        else f"The {change['what']} was changed after step {change['step']}."
        for change in changes
    ]
