"""The commands and their flags."""

import argparse
import re
from collections.abc import Sequence

from ripo_jax.version import __version__

_COMMANDS = {
    "train": "train a model, or resume a run; the default",
    "sweep": "train a config under several objectives, settings and seeds, and compare them in one report",
    "eval": "measure avg@k and pass@k of a checkpoint, or of the config's model",
    "sample": "print answers to prompts, from a checkpoint or from the config's model",
    "report": "write one HTML file that shows and compares runs",
    "data": "show what a source holds; loads no weights",
    "grade": "score the responses in a file",
    "export": "write a checkpoint as a Hugging Face folder",
    "plan": "say whether a run will fit, and how fast it can be; loads no weights",
    "check": "test new machines in a few minutes: kernels, one short step, a save",
}
STALL_MINUTES = 60
_OVERRIDES = "Any config key can be set, as in --config.train.learning_rate=2e-6."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The result has `command`, that command's flags, and the config keys that were set as `overrides`."""
    top = argparse.ArgumentParser(
        usage="%(prog)s [COMMAND] --config=FILE[:OBJECTIVE] [FLAGS]",
        description="Trains a language model by reinforcement learning with verifiable rewards.",
        epilog=f"COMMAND --help lists a command's flags. {_OVERRIDES}",
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND", prog=top.prog)
    parsers = {
        name: commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    keys = sorted({argument.partition("=")[0] for argument in argv if argument.startswith("--config.")})
    for name in ("train", "sweep", "plan", "check", "eval", "sample", "data", "grade"):
        _config_flags(parsers[name], keys, required=name in ("train", "sweep", "plan", "check"))
    for name in ("train", "sweep", "eval", "export", "check"):
        _host_flags(parsers[name])
    for name in ("train", "sweep", "eval", "check"):
        text = f"end after so long without progress; 0 is never. By default {STALL_MINUTES}, and never on one CPU host"
        parsers[name].add_argument("--stall-minutes", type=_minutes, metavar="N", help=text)
    for name in ("train", "sweep", "eval"):
        text = "go on though the run's own reward, tool or objective has been edited"
        parsers[name].add_argument("--accept-changes", action="store_true", help=text)

    add = parsers["train"].add_argument
    add("--workdir", help="the run's folder, local or gs://; by default under runs/. A run that is there is resumed")
    add("--from", dest="branch", metavar="RUN:STEP", help="start from that checkpoint, with changed settings")

    add = parsers["sweep"].add_argument
    add("--workdir", required=True, help="for the runs and the report, local or gs://. Runs that are there go on")
    add("--objectives", default="", metavar="A,B", help="names or file.py:function; the first is the baseline")
    add("--seeds", type=int, default=1, metavar="N", help="how many, from the config's seed up; by default 1")
    add("--grid", action="append", default=[], metavar="KEY=A,B", help="try each value; several grids multiply")
    add("--variant", action="append", default=[], metavar="'KEY=A KEY=B'", help="keys set together; repeat for others")
    add("--pass-at", type=int, metavar="K", help="also evaluate each run's last step with K samples")
    add("--list", action="store_true", help="only check the configs, and list the runs")

    add = parsers["eval"].add_argument
    add("--workdir", help="a run's folder; its own config serves if --config is not given")
    add("--step", type=int, help="by default the newest checkpoint; 0 is the model that the run began from")

    add = parsers["sample"].add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="a user's turn; it goes through the model's chat template")
    add("--workdir", help="a run's folder")
    add("--step", type=int, help="by default the newest checkpoint; 0 is the model that the run began from")
    add("--model", help="where the run's model.path is now, if it has moved")
    add("--samples", type=int, default=1, metavar="N", help="answers to each prompt; by default %(default)s")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="by default %(default)s")
    add("--temperature", type=float, default=1.0, help="0 is greedy; by default %(default)s")
    add("--top-p", type=float, default=1.0, help="by default %(default)s")
    add("--seed", type=int, default=0, help="by default %(default)s")
    add("--json", action="store_true", help="print each answer as a line of JSON")

    add = parsers["report"].add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder or a sweep's, finished or in progress")
    add("--out", default="report.html", help="by default %(default)s")
    add("--paper", metavar="DIR", help="also write the table as CSV and LaTeX, and the plots as vector files")

    add = parsers["data"].add_argument
    add("source", metavar="SOURCE", help="a file, hf:ID[:split], tfds:NAME[:split] or a known name")
    add("--json", action="store_true", help="print each problem's prompt and answer as a line of JSON")

    parsers["grade"].add_argument("file", metavar="FILE", help="rows of response and answer")

    add = parsers["export"].add_argument
    add("--workdir", required=True, help="the run's folder")
    add("--out", required=True, help="a new folder, local or gs://")
    add("--step", type=int, help="by default the newest")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 can round away what was learnt")
    add("--model", help="where the run's model.path is now, if it has moved")

    add = parsers["plan"].add_mutually_exclusive_group().add_argument
    add("--devices", help="plan for these and not for this machine, as in v5e:8x8, tpu7x:2x2x4, 2xv6e:4x4 or b200:8")
    add("--topology", help="the same for TPUs, and compile the programs for them too; needs libtpu")
    parsers["plan"].add_argument("--median-tokens", type=int, help="of an answer; by default a quarter of the limit")
    parsers["plan"].add_argument("--json", action="store_true", help="print the figures as JSON")

    parsers["check"].add_argument("--workdir", required=True, help="where runs will go; it gets a temporary folder")

    implied = argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")
    given, left = top.parse_known_args(["train", *argv] if implied else argv or ["--help"])
    if left:
        hint = f". {_OVERRIDES}" if "config" in given and "=" in left[0] else ""
        parsers[given.command].error(f"unrecognized arguments: {' '.join(left)}{hint}")
    _check_hosts(given, parsers[given.command])
    given.overrides = {key.removeprefix("--config."): getattr(given, key) for key in keys}
    return given


def _minutes(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of minutes, such as 90")
    return float(text)


def _config_flags(parser: argparse.ArgumentParser, keys: list[str], required: bool) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("--config", required=required, help="a file or a bundled name, as in quickstart:disco")
    for key in keys:
        parser.add_argument(key, dest=key, help=argparse.SUPPRESS)


def _host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Not needed on Cloud TPU or under Slurm.").add_argument
    add("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="this one's number, from 0")


def _check_hosts(given: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    values = [getattr(given, name, None) for name in ("coordinator", "processes", "process_id")]
    if values.count(None) in (1, 2):
        parser.error("--coordinator, --processes and --process-id go together")
    if None not in values and not re.fullmatch(r".+:\d+", given.coordinator):
        parser.error("--coordinator needs a port, as in 10.0.0.2:1234")
    if None not in values and not 0 <= given.process_id < given.processes:
        parser.error("--process-id counts from 0, and must be below --processes")
