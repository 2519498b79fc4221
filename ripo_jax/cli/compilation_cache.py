"""Where the commands keep compiled programs.

JAX writes that cache from the first host alone. Were it on that host's own disk, a resumed run would load a program
there while the other hosts compile it. GPU hosts share out the tuning of a program, so they would wait for the first.
"""

import importlib.metadata

import jax

from ripo_jax import storage
from ripo_jax.storage import cache


def use(workdir: str | None = None) -> None:
    """Call it once the hosts have joined, and before anything is compiled. `workdir` is a folder that all hosts see."""
    several_hosts = jax.process_count() > 1
    folder = jax.config.values["jax_compilation_cache_dir"]
    if folder is None:
        folder = _default_folder(workdir, several_hosts)
        jax.config.update("jax_compilation_cache_dir", folder)
    if folder and "://" in folder:  # XLA would put its own there too, and cannot
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")

    # In this one release, a program loaded from the cache tags its messages to other CPU hosts differently from the
    # same program freshly compiled, so both sides wait for ever. A shared folder is no help: the hosts' keys differ.
    if several_hosts and jax.default_backend() == "cpu" and importlib.metadata.version("jaxlib") == "0.12.1":
        jax.config.update("jax_enable_compilation_cache", False)


def _default_folder(workdir: str | None, several_hosts: bool) -> str | None:
    run = storage.path(workdir) if workdir else None
    # Machines that write to a bucket may be replaced, and their disks with them.
    if run and (several_hosts or storage.in_bucket(run)):
        return str(run / "xla")
    return None if several_hosts else str(cache.home() / "xla")
