"""How two trainers take turns step by step, so that a slow spell of the machine meets both.

The peers' environment imports this too, so it needs only the standard library.
"""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks import memory

Step = dict[str, Any]


def hand_over(job: dict[str, Any], step: Step) -> None:
    """In a trainer's process: reports a step to `processes.steps`, and waits until the next is wanted."""
    with socket.socket(fileno=os.dup(job["channel"])) as channel:
        channel.sendall(json.dumps(step | {"peak_bytes": memory.take_peak()}).encode() + b"\n")
        if not channel.recv(1):  # the benchmark is gone
            os._exit(1)


def alternate(sides: Mapping[str, Iterator[Step]], repeats: int, same_steps: bool = False) -> dict[str, dict[str, Any]]:
    """For each side, `all` the steps that it took, and the `timed` ones. Those of one index were neighbours.

    The first round warms up, and a round in which a side compiles is not timed. The sides after that one sit it out,
    unless all must take the `same_steps` to do the same work.
    """
    taken = {name: [next(side)] for name, side in sides.items()}
    rounds = []
    for _ in range(2 * repeats + 8):
        steps = {}
        for name, side in sides.items():
            steps[name] = next(side)
            taken[name].append(steps[name])
            if has_compiled(steps[name]) and not same_steps:
                break
        if not any(map(has_compiled, steps.values())):
            rounds.append(steps)
        if len(rounds) == repeats:
            return {name: {"all": taken[name], "timed": [steps[name] for steps in rounds]} for name in sides}
    raise ChildProcessError(f"Only {len(rounds)} of {2 * repeats + 8} rounds compiled nothing.")


def has_compiled(step: Step) -> bool:
    return step.get("seconds_compiling", 0) > 0
