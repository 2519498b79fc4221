"""The optimizer that a config names: AdamW, Muon or a user's own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ripo_jax.config import Train
from ripo_jax.core import own_code
from ripo_jax.core.errors import UserError
from ripo_jax.learner import muon, own_optimizer
from ripo_jax.learner.own_optimizer import OwnOptimizer
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Weights, is_trained

_ADAM_KEYS = ("adam_beta1", "adam_beta2", "adam_eps")
_KEYS = ("weight_decay", *_ADAM_KEYS)  # of `train`


@dataclasses.dataclass(frozen=True)
class UpdateRule:
    """How a gradient changes the weights, for any model and mesh."""

    name: str  # as in the config
    settings: tuple[tuple[str, float], ...]  # `_KEYS`, with their values
    grad_clip: float | None
    own: OwnOptimizer | None

    def transform(self, arch: Architecture, learning_rate: Any) -> optax.GradientTransformation:
        settings = dict(self.settings)
        if self.own:
            return self.own(learning_rate, kinds=kinds(arch), **settings)
        beta1, beta2, eps = (settings[key] for key in _ADAM_KEYS)
        adamw = optax.adamw(learning_rate, beta1, beta2, eps, weight_decay=settings["weight_decay"])
        if self.name == "adamw":
            return adamw
        labels = {name: "muon" if kind == "matrix" else "adamw" for name, kind in kinds(arch).items()}
        return optax.partition(
            {"muon": muon.for_stacks(learning_rate, settings["weight_decay"]), "adamw": adamw}, labels
        )

    @property
    def version(self) -> own_code.Version | None:
        return self.own.version if self.own else None

    @property
    def label(self) -> str:
        """A stored state goes on only under the label that it was stored with."""
        if not self.own:
            return self.name
        taken = [f"{key}={value}" for key, value in self.settings if key in self.own.asked]
        return f"{self.name.rpartition(':')[2]} ({', '.join([f'version {self.own.version.digest}', *taken])})"

    def check(self, models: Sequence[Architecture]) -> None:
        """Refuses a key that has no effect on any of the models that learn, and an own optimizer that fails on one."""
        if self.own:
            unused = [key for key in _KEYS if key not in self.own.asked]
            reason = f"{self.name} has no parameter of that name. Add one"
        else:
            only_muon = self.name == "muon" and all(set(kinds(arch).values()) == {"matrix"} for arch in models)
            unused = list(_ADAM_KEYS) if only_muon else []
            reason = "with LoRA, Muon leaves no weight to AdamW. Use train.optimizer=adamw"
        for key, value in self.settings:
            if key in unused and value != getattr(Train, key) and (key, value) != ("weight_decay", 0):
                raise UserError(f"train.{key} is {value}, but would have no effect: {reason}, or leave the key unset.")
        if self.own:
            for arch in models:
                self.own.try_on(shapes(arch), {"kinds": kinds(arch), **dict(self.settings)})


def of(train: Train, function: Callable[..., Any] | None = None) -> UpdateRule:
    """`function` is the one that `train.optimizer` stands for, if it was passed as a value."""
    own = own_optimizer.load(train.optimizer, function, ("kinds", *_KEYS)) if ":" in train.optimizer else None
    return UpdateRule(train.optimizer, tuple((key, getattr(train, key)) for key in _KEYS), train.grad_clip, own)


def shapes(arch: Architecture) -> Weights:
    """Of the weights that learn."""
    table = weights.table(arch)
    return {name: jax.ShapeDtypeStruct(table[name].shape, jnp.float32) for name in table if is_trained(arch, name)}


def kinds(arch: Architecture) -> dict[str, str]:
    """Each weight that learns is a matrix, embedding, head, norm or bias. Stacked, the last two have two axes too."""
    return {name: "matrix" if like.ndim >= 3 else name.rpartition("_")[2] for name, like in shapes(arch).items()}
