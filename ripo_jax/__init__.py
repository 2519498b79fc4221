"""Reinforcement learning for language models with verifiable rewards, in JAX.

The names of `__all__` are the public ones, and docs/library.md describes them. Each loads its module on first use, so
that importing the package, or `ripo_jax.objectives`, does not load the trainer.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ripo_jax.version import __version__

if TYPE_CHECKING:
    from ripo_jax import objectives
    from ripo_jax.config import base_config
    from ripo_jax.config_files import load_config, recipe
    from ripo_jax.errors import Stopped, UserError
    from ripo_jax.tasks.catalogue import BOX_INSTRUCTION
    from ripo_jax.tasks.problem import Problem
    from ripo_jax.training.loop import train
    from ripo_jax.workflows.evaluate import evaluate
    from ripo_jax.workflows.policy import Policy, Sample, load_policy

__all__ = [
    "BOX_INSTRUCTION",
    "Policy",
    "Problem",
    "Sample",
    "Stopped",
    "UserError",
    "__version__",
    "base_config",
    "evaluate",
    "load_config",
    "load_policy",
    "objectives",
    "recipe",
    "train",
]
_MODULES = {
    "base_config": "config",
    **dict.fromkeys(("load_config", "recipe"), "config_files"),
    **dict.fromkeys(("Stopped", "UserError"), "errors"),
    "BOX_INSTRUCTION": "tasks.catalogue",
    "Problem": "tasks.problem",
    "train": "training.loop",
    "evaluate": "workflows.evaluate",
    **dict.fromkeys(("Policy", "Sample", "load_policy"), "workflows.policy"),
}


def _load(name: str) -> Any:
    if name == "objectives":
        return importlib.import_module("ripo_jax.objectives")
    if name not in _MODULES:
        raise AttributeError(f"module 'ripo_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ripo_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _load
