"""How the processes of one run find each other: from flags, under Slurm or on Cloud TPU."""

import importlib.util
import os

import jax

from ripo_jax.core.errors import UserError

_NO_CLUSTER = "coordinator_address should be defined"  # JAX's words when it recognises none
_BY_HAND = "Give each host --coordinator=HOST:PORT, --processes and --process-id."


def join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Connects this process to the run's others, if it has any. It must precede any use of a device."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM; see `core.stopping`
    if coordinator:
        on_loopback = coordinator.startswith(("127.", "localhost:"))
        bind = coordinator if on_loopback else None  # None is every interface
        jax.distributed.initialize(
            coordinator, processes, process_id, cluster_detection_method="deactivate", coordinator_bind_address=bind
        )
    elif "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        _join_under_slurm()
    elif "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        _join_on_tpus()


def _join_under_slurm() -> None:
    """Joins Slurm's other tasks. JAX expects one for each GPU, so a task alone on its node is given them all."""
    alone = os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) if alone else 0
    jax.distributed.initialize(local_device_ids=list(range(gpus)) or None, cluster_detection_method="slurm")


def _join_on_tpus() -> None:
    """Joins the other hosts of a TPU slice.

    GKE, Kaggle and Colab name the hosts in the environment. On a TPU VM, JAX asks the metadata server.
    """
    named = _named_tpu_hosts()
    if named == 1:  # Kaggle's name for it is `local`, which JAX would try to look up for five minutes
        return
    if not named and not importlib.util.find_spec("libtpu"):
        return
    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if _NO_CLUSTER not in cause:
            raise UserError(f"Could not join the other hosts of this TPU slice: {cause}.\n{_BY_HAND}") from error
        if named:
            raise UserError(
                f"The environment names {named} TPU hosts, but JAX finds no TPU on this one.\n"
                'Install its runtime with pip install -e ".[tpu]", and check that this process may use the chips.'
            ) from error
        if jax.process_count() > 1:  # as the TPU's own runtime sees it
            raise UserError(f"This TPU slice has several hosts, but JAX cannot find them.\n{_BY_HAND}") from error


def _named_tpu_hosts() -> int:
    """How many TPU hosts the environment names, over all slices."""
    in_slice = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    slices = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)
    return len(in_slice.split(",")) * slices if in_slice else 0
