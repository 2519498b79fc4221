"""The command line. JAX is imported only once the arguments are read, so that --help answers at once."""

import argparse
import logging
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ripo_jax.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    arguments, overrides = _parse(sys.argv[1:] if argv is None else argv)
    logger = logging.getLogger("ripo_jax")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    try:
        _train(arguments, overrides)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(
            f"Error: a device ran out of memory. {str(error).splitlines()[0][:200]}\n"
            "Lower train.microbatch_tokens for the update, or rollout.cache_tokens and rollout.slots for the sampler."
        )
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        sys.exit(130)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = argparse.ArgumentParser(
        usage="%(prog)s --config=FILE[:OBJECTIVE] [--workdir=DIR] [--config.KEY=VALUE ...]",
        description="Trains a language model by reinforcement learning with verifiable rewards.",
        epilog="Any config key can be set, as in --config.train.learning_rate=2e-6.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a config file or a bundled name, as in quickstart:disco")
    parser.add_argument("--workdir", help="the run's folder, by default under runs/; a run that is there is resumed")
    flags = {argument.partition("=")[0] for argument in argv if argument.startswith("--config.")}
    for flag in flags:
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    return arguments, {flag.removeprefix("--config."): getattr(arguments, flag) for flag in sorted(flags)}


def _train(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    from ripo_jax import config, config_files

    checked = config_files.load(arguments.config, overrides)
    # The default folder is named after the experiment: the same command resumes it, and a changed one starts anew.
    recipe, objective = Path(arguments.config.partition(":")[0]).stem, checked.objective["name"].rpartition(":")[2]
    workdir = arguments.workdir or f"runs/{recipe}-{objective}-{config.digest(checked)}"
    _use_compilation_cache()

    from tqdm.contrib.logging import logging_redirect_tqdm

    from ripo_jax.training import loop

    with logging_redirect_tqdm([logging.getLogger("ripo_jax")]):
        metrics = loop.train(checked, workdir)
    print(_summary(metrics, workdir))


def _use_compilation_cache() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", str(Path(home) / "ripo_jax" / "xla"))


def _summary(metrics: list[dict[str, Any]], workdir: str) -> str:
    if not metrics:
        return f"Run folder: {workdir}"
    last = [row["reward"] for row in metrics[-5:]]
    return (
        f"Mean reward: {metrics[0]['reward']:.3f} at step {metrics[0]['step']}, {statistics.fmean(last):.3f} over "
        f"the last {len(last)} of {metrics[-1]['step']} steps.\nRun folder: {workdir}"
    )
