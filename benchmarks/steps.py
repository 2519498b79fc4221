"""Whole steps of the trainer, started by its command line and timed by its own metrics.jsonl.

A step in which JAX traced or compiled anything is not timed, and the run goes on until it has enough others.
"""

import collections
import json
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks import processes, timing
from ripo_jax import cli
from ripo_jax.sampler import sizes


def _rows(file: Path) -> list[dict[str, Any]]:
    """Those that are complete."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def _step(workdir: Path, metrics: dict[str, Any]) -> dict[str, Any]:
    groups = collections.defaultdict(list)
    for answer in _rows(workdir / "rollouts" / f"{metrics['step']}.jsonl"):
        groups[answer["group"]].append(answer)
    return {
        **{key: value for key, value in metrics.items() if key.startswith("seconds")},
        "prompts": [group[0]["answer"] for group in groups.values()],  # the benchmark puts each one's number there
        "lengths": [[answer["length"] for answer in group] for group in groups.values()],
        "mixed": [len({answer["reward"] for answer in group}) > 1 for group in groups.values()],
    }


def _timed_steps(job: dict[str, Any], spans: dict[int, list[timing.Span]]) -> dict[str, Any]:
    """Waits for them."""
    workdir = Path(job["workdir"])
    repeats = job["repeats"]
    while True:
        time.sleep(0.25)
        rows = _rows(workdir / "metrics.jsonl")
        clean = [row for row in rows[1:] if row["step"] not in spans][:repeats]
        if len(clean) == repeats:
            break
        if len(rows) > 2 * repeats + 8:
            raise RuntimeError(f"Only {len(clean)} of {len(rows)} steps compiled nothing.")
    compiled = [step for step in range(1, clean[-1]["step"]) if step in spans]
    return {
        "steps": [_step(workdir, row) for row in clean],
        "compiled_in": compiled,
        "compiling": sum(timing.covered(spans[step]) for step in compiled),
    }


def _watch(job: dict[str, Any], spans: dict[int, list[timing.Span]]) -> None:
    try:
        processes.finish(job, _timed_steps(job, spans))
    except Exception:  # the trainer would go on without end
        processes.finish(job, {"error": traceback.format_exc()})


def main(job: dict[str, Any]) -> None:
    if job.get("as_a_real_model"):  # a thin one would not take the same paths
        sizes._SMALL_MODEL = sizes._LONG_SEQUENCE = 0
    spans: dict[int, list[timing.Span]] = collections.defaultdict(list)
    metrics = Path(job["workdir"], "metrics.jsonl")
    timing.on_compiling(lambda span: spans[len(_rows(metrics)) + 1].append(span))
    threading.Thread(target=_watch, args=(job, spans), daemon=True).start()
    cli.main([*job["argv"], f"--workdir={job['workdir']}"])


if __name__ == "__main__":
    main(json.load(sys.stdin))
