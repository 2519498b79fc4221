"""Measures speed beside TRL and transformers. On an accelerator it runs benchmarks.accelerator, whose parts differ."""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import parts, processes, random_model, workloads
from ripo_jax.core.errors import UserError, unknown

_REPEATS = 3
_WITHOUT_PEER = ["kernels", "decode", "update", "step"]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all; on a CPU: {', '.join(parts.NAMES)}")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="by default %(default)s")
    add("--gsm8k", default="gsm8k", metavar="FILE", help="GSM8K's training set, if it is not to come from the Hub")
    add("--repeats", type=int, default=_REPEATS, help="timed ones, after a warm-up; by default %(default)s")
    add("--no-peer", action="store_true", help="measure this project alone")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys, as in train.microbatch_tokens=1024")
    add("--beside", nargs="+", default=[], metavar="KEY=VALUE", help="ours with these keys takes TRL's place")
    add("--memory-on", choices=parts.IN_TURNS, help="the workload of the part `memory`; by default short")
    add("--toy", action="store_true", help="a tiny random model and tiny sizes, to see that the benchmark works")
    add("--out", type=Path, help="the JSON file for the results; by default runs/benchmark-DATE-TIME.json")
    given = parser.parse_args(argv)
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not all("=" in item for item in given.set + given.beside):
        parser.error("--set and --beside take KEY=VALUE")
    return given


def _on_accelerator(given: argparse.Namespace) -> int:
    if given.out or given.repeats != _REPEATS or given.beside or given.memory_on:
        raise UserError(
            "--out, --repeats, --beside and --memory-on are for a CPU. "
            "On an accelerator the results are printed as JSON lines."
        )
    options = {"--only": given.parts or (_WITHOUT_PEER if given.no_peer else []), "--set": given.set}
    flags = [word for flag, values in options.items() if values for word in (flag, *values)] + ["--toy"] * given.toy
    return subprocess.run([sys.executable, "-m", "benchmarks.accelerator", *flags], cwd=processes.ROOT).returncode


def _on_cpu(given: argparse.Namespace, sizes: workloads.Sizes, machine: dict[str, Any], folder: Path) -> int:
    """A part that fails does not keep the others from running."""
    names = given.parts or parts.NAMES
    if wrong := [name for name in names if name not in parts.NAMES]:
        raise unknown("part", wrong[0], parts.NAMES)
    in_turns = set(names) & set(parts.IN_TURNS)
    if given.beside and not in_turns:
        raise UserError(f"--beside is for the parts {' and '.join(parts.IN_TURNS)}.")
    if not given.no_peer and ("ragged" in names or (in_turns and not given.beside)):
        processes.peer_python()
    model = str(Path(given.model).resolve()) if Path(given.model).is_dir() else given.model
    if given.toy:
        model = random_model.write(folder / "toy", sizes.thin_width, ends=True)
    gsm8k = "arithmetic" if given.toy and given.gsm8k == "gsm8k" else given.gsm8k
    settings = dict(item.split("=", 1) for item in given.set)
    beside = dict(item.split("=", 1) for item in given.beside)
    chosen = parts.Parts(model, gsm8k, sizes, given.repeats, not given.no_peer, settings, machine["flops"], folder)
    chosen = dataclasses.replace(chosen, beside=beside, memory_on=given.memory_on or "short")

    record: dict[str, Any] = {"machine": machine, "model": "toy" if given.toy else given.model}
    record |= {"settings": settings, "beside": beside, "parts": {}}
    out = given.out or Path("runs", time.strftime("benchmark-%Y%m%d-%H%M%S.json"))
    out.parent.mkdir(parents=True, exist_ok=True)
    print(
        f"{machine['cpu']}, {machine['cores']} cores, {machine['flops'] / 1e9:.0f} GFLOP/s in matrix products; "
        f"{', '.join(map(' '.join, machine['versions'].items()))}.\n"
        f"{record['model']} in float32. Figures are medians, with the least and the most. They are saved in {out}."
    )
    for name in names:
        print(f"\n{name}: ", end="", flush=True)
        try:
            print(result := getattr(chosen, name)(), flush=True)
            record["parts"][name] = dataclasses.asdict(result)
        except (ChildProcessError, UserError) as error:
            print(f"FAILED. {error}", flush=True)
            record["parts"][name] = {"error": str(error)}
        out.write_text(json.dumps(record, indent=1) + "\n")
    return any("error" in part for part in record["parts"].values())


def main(argv: Sequence[str] | None = None) -> int:
    given = _parse(argv)
    sizes = workloads.TOY if given.toy else workloads.Sizes()
    machine = processes.ours("machine", {"size": sizes.matrix})
    if machine["platform"] != "cpu":
        return _on_accelerator(given)
    with tempfile.TemporaryDirectory() as folder:
        return _on_cpu(given, sizes, machine, Path(folder))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ChildProcessError, subprocess.CalledProcessError, UserError) as error:
        sys.exit(f"Error: {error}")
