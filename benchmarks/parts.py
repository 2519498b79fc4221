"""The parts of the CPU benchmark: which measurements each takes, and how it holds them against its targets."""

import contextlib
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes, random_model, turns, workloads
from benchmarks.results import Cell, Result, Target, median, ratio, ratio_of_neighbours
from benchmarks.workloads import Sizes, Workload
from ripo_jax.models import costs
from ripo_jax.sampler.sizes import token_bytes

NAMES = ("long", "short", "ragged", "uniform", "disco", "launch", "scaling", "memory")
IN_TURNS = ("long", "short")
_SECONDS = "seconds"
_COMPILING = "compiling, s"
_MEMORY = "peak memory, GB"
_SPEED = "tokens a second"
_SHARE = "share of matrix speed, %"
_WORK = "arithmetic, GFLOP"
_CACHE = "cache, GB"
_GRADIENT_TOLERANCE = 1e-4
_SLACK_GB = 0.25  # for compiling more row lengths, and a longer row's activations
_LEVEL = 3  # percent; a peak that has grown by no more counts as level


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
    beside: dict[str, object] = dataclasses.field(default_factory=dict)  # keys with which ours takes TRL's place
    memory_on: str = "short"

    def long(self) -> Result:
        source = f"the first questions of {Path(self.gsm8k).name}"
        result = self._in_turns(self._questions(), source, rows=8, speed_up=2.5)
        if "TRL" in result.columns:
            share = ratio(result.columns["ours"], result.columns["TRL"], _MEMORY)
            result.targets.append(Target("peak memory over TRL's", share, "at most", 0.5))
        return result

    def short(self) -> Result:
        return self._in_turns(self._additions(), "additions", rows=16, speed_up=3.5)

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
        raw: dict[str, Any] = {}
        columns = {}
        targets = []
        for name, shape in shapes.items():
            work = Workload(model, shape, workloads.additions(shape.prompts))
            job = self._job(work, "grpo", {}) | {"as_a_real_model": True}
            raw |= self._alternate({name: processes.our_steps(job)})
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

    def memory(self) -> Result:
        work = self._questions() if self.memory_on == "long" else self._additions()
        with contextlib.closing(processes.our_steps(self._job(work, "grpo", {}))) as side:
            steps = list(itertools.islice(side, self.sizes.memory_steps))
        about = f"{len(steps)} GRPO steps of `{self.memory_on}`: {work.shape}."
        return memory_over_steps(about, steps)

    def _questions(self) -> Workload:
        return Workload(self.model, self.sizes.long, workloads.first_questions(self.gsm8k, self.sizes.long.prompts))

    def _additions(self) -> Workload:
        return Workload(self.model, self.sizes.short, workloads.additions(self.sizes.short.prompts))

    def _job(self, work: Workload, objective: str, settings: dict[str, object]) -> dict[str, Any]:
        return {"argv": work.argv(self.folder, objective, settings | self.settings), "repeats": self.repeats}

    def _in_turns(self, work: Workload, source: str, rows: int, speed_up: float) -> Result:
        about = f"A GRPO step on {source}: {work.shape}."
        sides = {"ours": processes.our_steps(self._job(work, "grpo", {}))}
        if self.beside:
            other = " ".join(f"{key}={value}" for key, value in self.beside.items())
            sides[other] = processes.our_steps({"argv": work.argv(self.folder, "grpo", self.settings | self.beside)})
            speed_up = 1
        elif self.with_peer:
            job = {"model": self.model, "questions": work.questions, "prompts": work.prompts, "rows": rows}
            sides["TRL"] = processes.trl_steps(work.shape._asdict() | job)
            about += f" TRL's micro-batch is {rows} rows."
        raw = self._alternate(sides)
        columns = {name: self._steps(work, run, skips=name != "TRL") for name, run in raw.items()}
        targets = []
        for other in list(sides)[1:]:
            about += " The two take turns, and a ratio is the median over neighbouring steps."
            by_time = ratio_of_neighbours(columns[other], columns["ours"], _SECONDS)
            targets.append(Target(f"speed over that of {other}", by_time, "at least", speed_up))
            # Answers differ by chance in length and reward, and with them the work of a step.
            by_work = ratio_of_neighbours(columns["ours"], columns[other], _SHARE)
            targets.append(Target("the same, for equal arithmetic", by_work, "at least", speed_up))
        return Result(about, columns, targets, raw)

    def _alternate(self, sides: dict[str, processes.Steps]) -> dict[str, dict[str, Any]]:
        """When one side fails, the others are ended too."""
        with contextlib.ExitStack() as stack:
            for side in sides.values():
                stack.callback(side.close)
            return turns.alternate(sides, self.repeats, same_steps=bool(self.beside))

    def _steps(self, work: Workload, run: dict[str, Any], skips: bool) -> dict[str, Cell]:
        """The arithmetic is a forward pass to sample and three for the gradient. Groups that are skipped earn none."""
        steps = run["timed"]
        flops = [
            work.forward_flops(step["prompts"], step["lengths"])
            + 3 * work.forward_flops(step["prompts"], step["lengths"], step["mixed"] if skips else True)
            for step in steps
        ]
        tokens = [int(np.sum(step["lengths"])) for step in steps]
        seconds = [step["seconds"] for step in steps]
        column: dict[str, Cell] = {_SECONDS: seconds}
        for key in (key for key in steps[0] if key.startswith("seconds_") and key != "seconds_compiling"):
            column[f"  {key.removeprefix('seconds_')}"] = [step.get(key, 0) for step in steps]
        column |= self._rates(seconds, tokens, flops)
        column["mixed groups, %"] = [100 * float(np.mean(step["mixed"])) for step in steps]
        if compiled := list(filter(turns.has_compiled, run["all"])):
            column["steps not timed, as they compiled"] = len(compiled)
            column[_COMPILING] = sum(step["seconds_compiling"] for step in compiled)
        return column | {_MEMORY: max(step["peak_bytes"] for step in run["all"]) / 1e9}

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


def memory_over_steps(about: str, steps: list[turns.Step]) -> Result:
    """A new shape may need more memory, so only the steps after the last that compiled count.

    Their peak is held against the one before. Compiling may have raised that, so their halves are compared too.
    """
    peaks = [step["peak_bytes"] / 1e9 for step in steps]
    compiled = [number for number, step in enumerate(steps, 1) if turns.has_compiled(step)]
    last = compiled[-1]
    spans = {f"up to step {last}": peaks[:last], "after it": peaks[last:]}
    columns: dict[str, dict[str, Cell]] = {name: {_MEMORY: span} for name, span in spans.items() if span}
    targets = [
        Target("steps after the last that compiled", len(steps) - last, "at least", len(steps) // 4),
        Target("growth of the peak in them, %", 100 * (max(peaks) / max(peaks[:last]) - 1), "at most", _LEVEL),
    ]
    if half := (len(steps) - last) // 2:
        growth = max(peaks[-half:]) / max(peaks[last : last + half])
        targets.append(Target("growth from their first half to their second, %", 100 * (growth - 1), "at most", _LEVEL))
    return Result(f"{about} These compiled: {', '.join(map(str, compiled))}.", columns, targets, {"steps": steps})


def _costs(run: dict[str, Any]) -> dict[str, Cell]:
    return ({_COMPILING: run["compiling"]} if "compiling" in run else {}) | {_MEMORY: run["peak_bytes"] / 1e9}
