"""The parts of the CPU benchmark: which measurements each takes, and how it holds them against its targets."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes, random_model, workloads
from benchmarks.results import Cell, Result, Target, median, ratio
from benchmarks.workloads import Sizes, Workload
from ripo_jax.models import costs
from ripo_jax.sampler.sizes import token_bytes

NAMES = ("long", "short", "ragged", "uniform", "disco", "launch", "scaling")
WITH_PEER = ("long", "short", "ragged")
_SECONDS = "seconds"
_COMPILING = "compiling, s"
_MEMORY = "peak memory, GB"
_SPEED = "tokens a second"
_SHARE = "share of matrix speed, %"
_WORK = "arithmetic, GFLOP"
_CACHE = "cache, GB"
_GRADIENT_TOLERANCE = 1e-4
_SLACK_GB = 0.25  # for compiling more row lengths, and a longer row's activations


@dataclasses.dataclass(frozen=True)
class Parts:
    model: str
    gsm8k: str
    sizes: Sizes
    repeats: int
    with_peer: bool
    settings: dict[str, object]  # config keys, for our side
    matrix_flops: float
    folder: Path

    def long(self) -> Result:
        work = Workload(self.model, self.sizes.long, workloads.first_questions(self.gsm8k, self.sizes.long.prompts))
        result = self._against_trl(work, f"the first questions of {Path(self.gsm8k).name}", rows=8, speed_up=2.5)
        if self.with_peer:
            share = ratio(result.columns["ours"], result.columns["TRL"], _MEMORY)
            result.targets.append(Target("peak memory over TRL's", share, "at most", 0.5))
        return result

    def short(self) -> Result:
        return self._against_trl(self._additions(), "additions", rows=16, speed_up=3.5)

    def ragged(self) -> Result:
        shape = self.sizes.ragged
        middle = self.sizes.ragged_median
        slots = self.sizes.ragged_slots
        work = Workload(self.model, shape, workloads.additions(shape.prompts), system_prompt="")
        lengths = costs.long_tailed((shape.prompts,), middle, shape.new_tokens)
        job = {"model": self.model, "prompts": work.prompts, "lengths": lengths.tolist(), "slots": slots}
        own = self._job(work, "grpo", {"rollout.slots": slots}) | {"repeats": min(self.repeats, 2)}
        raw = {"ours": processes.ours("ragged", job | own)}
        if self.with_peer:
            raw["transformers"] = processes.peer("generate", job)
        flops = work.forward_flops(range(shape.prompts), lengths[:, None].tolist())
        columns = {
            name: self._rates(run["seconds"], run["tokens"], flops)
            | {"decode steps": run["decode_steps"]}
            | _costs(run)
            for name, run in raw.items()
        }
        targets = []
        if self.with_peer:
            speed_up = ratio(columns["ours"], columns["transformers"], _SPEED)
            targets.append(Target("useful tokens a second over transformers'", speed_up, "at least", 2))
        about = (
            f"{shape.prompts} answers of log-normal lengths (median {middle}, cap {shape.new_tokens}), {slots} at a "
            f"time. Each has its own prompt of up to {max(map(len, work.prompts))} tokens, so no prefill is shared."
        )
        return Result(about, columns, targets, raw)

    def uniform(self) -> Result:
        raw, columns = self._updates("uniform", minibatches=1)
        targets = [
            Target(
                "time over all mixed", ratio(columns["half uniform"], columns["all mixed"], _SECONDS), "at most", 0.6
            ),
            Target("gradient's relative gap to no skipping", raw["gradient_error"], "at most", _GRADIENT_TOLERANCE),
        ]
        about = f"One RIPO update on {self.sizes.short}, all of full length. Every other group is all right or wrong."
        return Result(about, columns, targets, raw)

    def disco(self) -> Result:
        raw, columns = self._updates("disco", minibatches=4)
        target = Target("DisCO's time over RIPO's", ratio(columns["DisCO"], columns["RIPO"], _SECONDS), "at most", 1.3)
        about = f"Four updates on {self.sizes.short} in all, of full length. Every group is mixed."
        return Result(about, columns, [target], raw)

    def launch(self) -> Result:
        own = {"model.path": self.model, "eval.every": 0}
        argv = ["--config=configs/quickstart.py", *workloads.flags(own | self.settings)]
        runs = [processes.ours("first_token", {"argv": argv}, self.folder / "xla") for _ in range(1 + self.repeats)]
        labels = {"seconds": _SECONDS, "seconds_setup": "  before sampling", "compiling": "compiling or loading, s"}
        columns: dict[str, dict[str, Cell]] = {
            name: {label: [run[key] for run in chosen] for key, label in labels.items()}
            for name, chosen in (("first launch", runs[:1]), ("warm cache", runs[1:]))
        }
        target = Target("seconds with a warm cache", median(columns["warm cache"][_SECONDS]), "at most", 20)
        about = "From starting the quickstart, with no evaluation, until the sampler first returns tokens."
        return Result(about, columns, [target], {"runs": runs})

    def scaling(self) -> Result:
        base = self.sizes.scaling
        width = self.sizes.thin_width
        model = random_model.write(self.folder / "thin", width, ends=False)
        shapes = {
            "base": base,
            "10× prompts": base._replace(prompts=10 * base.prompts),
            "10× length": base._replace(new_tokens=10 * base.new_tokens),
        }
        raw = {}
        columns = {}
        targets = []
        for name, shape in shapes.items():
            work = Workload(model, shape, workloads.additions(shape.prompts))
            raw[name] = processes.ours("steps", self._job(work, "grpo", {}) | {"as_a_real_model": True})
            tokens = sum(map(len, work.prompts)) + shape.prompts * shape.group_size * shape.new_tokens
            cache = tokens * token_bytes(work.arch, np.float32, 1) / 1e9
            columns[name] = self._steps(work, raw[name], skips=True) | {_CACHE: cache}
        for name in list(shapes)[1:]:
            time, work_done = (ratio(columns[name], columns["base"], label) for label in (_SECONDS, _WORK))
            memory, cache = (median(columns[name][k]) - median(columns["base"][k]) for k in (_MEMORY, _CACHE))
            targets.append(Target(f"{name}: growth of time, to the arithmetic's", time, "at most", work_done))
            added = f"{name}: added GB, to the cache's and {_SLACK_GB}"
            targets.append(Target(added, memory, "at most", cache + _SLACK_GB))
        about = (
            f"GRPO steps of a random model with 2 layers of width {width}, from {base}, all of full length. "
            "The cache is what all of a step's tokens would take; peak memory includes Python, JAX and the compiler."
        )
        return Result(about, columns, targets, raw)

    def _additions(self) -> Workload:
        return Workload(self.model, self.sizes.short, workloads.additions(self.sizes.short.prompts))

    def _job(self, work: Workload, objective: str, settings: dict[str, object]) -> dict[str, Any]:
        return {"argv": work.argv(self.folder, objective, settings | self.settings), "repeats": self.repeats}

    def _against_trl(self, work: Workload, source: str, rows: int, speed_up: float) -> Result:
        raw = {"ours": processes.ours("steps", self._job(work, "grpo", {}))}
        if self.with_peer:
            job = {"model": self.model, "questions": work.questions, "rows": rows, "repeats": self.repeats}
            raw["TRL"] = processes.peer("trl_steps", work.shape._asdict() | job | {"prompts": work.prompts})
        columns = {name: self._steps(work, run, skips=name == "ours") for name, run in raw.items()}
        targets = []
        if self.with_peer:
            ours, trl = columns.values()
            targets.append(Target("speed over TRL's", ratio(trl, ours, _SECONDS), "at least", speed_up))
            # Answers differ by chance in length and reward, and with them the work of a step.
            targets.append(Target("the same, for equal arithmetic", ratio(ours, trl, _SHARE), "at least", speed_up))
        about = f"A GRPO step on {source}: {work.shape}. TRL's micro-batch is {rows} rows."
        return Result(about, columns, targets, raw)

    def _steps(self, work: Workload, run: dict[str, Any], skips: bool) -> dict[str, Cell]:
        """The arithmetic is a forward pass to sample and three for the gradient. Groups that are skipped earn none."""
        steps = run["steps"]
        flops = [
            work.forward_flops(step["prompts"], step["lengths"])
            + 3 * work.forward_flops(step["prompts"], step["lengths"], step["mixed"] if skips else True)
            for step in steps
        ]
        tokens = [int(np.sum(step["lengths"])) for step in steps]
        seconds = [step["seconds"] for step in steps]
        column: dict[str, Cell] = {_SECONDS: seconds}
        for key in (key for key in steps[0] if key.startswith("seconds_")):
            column[f"  {key.removeprefix('seconds_')}"] = [step.get(key, 0) for step in steps]
        column |= self._rates(seconds, tokens, flops)
        column["mixed groups, %"] = [100 * float(np.mean(step["mixed"])) for step in steps]
        if "compiled_in" in run:
            column["steps not timed, as they compiled"] = len(run["compiled_in"])
        return column | _costs(run)

    def _updates(self, part: str, minibatches: int) -> tuple[dict[str, Any], dict[str, dict[str, Cell]]]:
        work = self._additions()
        job = self._job(work, "ripo", {"train.minibatch_prompts": work.shape.prompts // minibatches})
        raw = processes.ours("updates", job | {"part": part})
        times = raw["times"].items()
        return raw, {name: {_SECONDS: run["seconds"], "compiling both, s": run["compiling"]} for name, run in times}

    def _rates(self, seconds: list[float], tokens: Any, flops: Any) -> dict[str, Cell]:
        """`tokens` and `flops` are given for each repeat, or once for all."""
        return {
            _SECONDS: seconds,
            "tokens": tokens,
            _SPEED: np.divide(tokens, seconds).tolist(),
            _WORK: np.divide(flops, 1e9).tolist(),
            _SHARE: (100 * np.divide(flops, seconds) / self.matrix_flops).tolist(),
        }


def _costs(run: dict[str, Any]) -> dict[str, Cell]:
    return ({_COMPILING: run["compiling"]} if "compiling" in run else {}) | {_MEMORY: run["peak_bytes"] / 1e9}
