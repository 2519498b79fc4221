"""The config's `code` section."""

import dataclasses

from ripo_jax.core.fields import Positive, Seconds


@dataclasses.dataclass(frozen=True)
class Code:
    """How programs are run and scored."""

    partial_credit: bool = False  # the reward is the fraction of tests passed; else 1 only if all pass
    timeout_s: Seconds = 5.0  # CPU time for one test
    memory_gb: Positive = 2.0  # a program's address space; task.memory_gb bounds it too
    unsafe_no_sandbox: bool = False  # run programs without bubblewrap, with your files and network open to them
