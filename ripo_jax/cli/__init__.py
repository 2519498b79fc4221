"""The command line. JAX is imported only once the arguments are read, so that --help answers at once."""

import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from ripo_jax.cli import arguments
from ripo_jax.errors import Stopped, UserError

_MODULES = {"data": "data_commands", "grade": "data_commands", "report": "report_command"}


def main(argv: Sequence[str] | None = None) -> None:
    given = arguments.parse(sys.argv[1:] if argv is None else argv)
    logger = logging.getLogger("ripo_jax")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    try:
        module = importlib.import_module(f"ripo_jax.cli.{_MODULES.get(given.command, 'commands')}")
        getattr(module, given.command)(given)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except Stopped as stop:
        print("Stopped, with every finished step saved. The same command goes on from there.", file=sys.stderr)
        sys.exit(128 + stop.args[0])
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = _out_of_memory(error) or traceback.format_exc().rstrip()
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            print(message, file=sys.stderr, flush=True)
            os._exit(1)  # an orderly exit would wait for hosts that are waiting for this one
        sys.exit(message)


def _out_of_memory(error: Exception) -> str | None:
    cause = next((line for line in str(error).splitlines() if "RESOURCE_EXHAUSTED" in line), None)
    return cause and (
        f"Error: a device ran out of memory. {cause[:200]}\n"
        "For the update, lower train.microbatch_tokens, set train.remat=full or raise mesh.tensor. For the sampler, "
        "lower rollout.cache_tokens or rollout.slots, or raise rollout.tensor. `plan` shows what takes the memory."
    )
