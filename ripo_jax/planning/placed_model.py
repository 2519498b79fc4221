"""A model and the devices that it runs on, before any of its weights are loaded."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ripo_jax.cluster import hardware, sharding
from ripo_jax.config import Config, Eval, Rollout
from ripo_jax.core.errors import UserError
from ripo_jax.learner.update_rules import UpdateRule
from ripo_jax.models import backends, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.objectives import Objective
from ripo_jax.planning import tuning
from ripo_jax.planning.layout import Layout, architecture, compute_type, decoding_kernel, sizes_beside
from ripo_jax.sampler import speculation
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.storage.hub import ModelFiles

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PlacedModel:
    """All that sampling needs to know of a model, but for its weights."""

    files: ModelFiles
    arch: Architecture
    tokenizer: Tokenizer
    mesh: Mesh
    dtype: np.dtype
    resident: int  # the bytes on each device that a sampler must leave alone
    decoding: backends.Backend | None = None  # a training run's kernel, which its evaluations take too
    _tuned: dict[object, backends.Backend] = dataclasses.field(default_factory=dict, init=False, compare=False)

    def sampling(self, temperature: float, top_p: float, top_k: int = 0) -> Sampling:
        return Sampling(self.tokenizer.size, self.tokenizer.stop_ids, temperature, top_p, top_k)

    def sampler(self, rollout: Rollout, how: Eval, answers: int, max_tokens: int) -> Sampler:
        """One that draws as `how` says. Of `rollout` it takes only the sizes, the kernel and `speculate`."""
        machines = hardware.present([*self.mesh.devices.flat])
        sizes = sizes_beside(rollout, self.arch, machines, self.dtype, self.resident, answers, max_tokens)
        attention = self._kernel(rollout, machines.chip, sizes)
        proposing = speculation.choose(rollout.speculate, self.arch, machines.chip, self.dtype, sizes, attention)
        sampling = self.sampling(how.temperature, how.top_p)
        return Sampler(self.arch, self.mesh, self.dtype, sampling, sizes, attention, proposing)

    def _kernel(self, rollout: Rollout, chip: hardware.Chip, sizes: Sizes) -> backends.Backend:
        """The choice for the first sampler serves those of other sizes too, unless only they outgrow a window."""
        shape = backends.Shape.of(self.arch.within(sizes.max_tokens), self.dtype)
        if self.decoding and not (shape.window and self.decoding.windows == "no"):
            return self.decoding
        key = (rollout.attention, rollout.speculate, shape.window)
        if key not in self._tuned:
            usual = decoding_kernel(rollout, chip, shape)
            if rollout.attention == "auto" and (why := backends.fallback("rollout", chip, shape)):
                _log.warning("%s", why)
            self._tuned[key] = tuning.decoding(usual, rollout, self.arch, sizes, [*self.mesh.devices.flat])
        return self._tuned[key]


def for_training(
    config: Config,
    files: ModelFiles,
    devices: Sequence[jax.Device],
    objective: Objective | None = None,
    record: Mapping[str, Any] | None = None,
    rule: UpdateRule | None = None,
) -> tuple[PlacedModel, Layout]:
    """On the config's mesh, beside the optimizer. A run that cannot fit is refused.

    Every host calls it. `record` is that of the run to go on from.
    """
    arch = architecture(config, files.json("config.json", required=True))
    tokenizer = _tokenizer(files, arch)
    layout = Layout(config, arch, hardware.present(devices), objective, rule=rule)
    layout.check_memory()
    for sentence in layout.fallbacks:
        _log.warning("%s", sentence)
    layout = tuning.tuned(layout, devices, record or {})
    mesh = layout.mesh(devices)
    decoding = None if config.is_supervised else layout.decoding
    return PlacedModel(files, arch, tokenizer, mesh, layout.dtype, layout.resident, decoding), layout


def for_sampling(config: Config, files: ModelFiles, devices: Sequence[jax.Device]) -> PlacedModel:
    """Alone on the default mesh. A run's own mesh was for its machines, which need not be these."""
    arch = architecture(config, files.json("config.json", required=True))
    tokenizer = _tokenizer(files, arch)
    machines = hardware.present(devices)
    dtype = compute_type(config, machines.chip)
    mesh = sharding.make_mesh(devices, *sharding.mesh_shape(len(devices), width=arch.embed, slices=machines.slices))
    return PlacedModel(files, arch, tokenizer, mesh, dtype, weights.per_device(arch, mesh) * dtype.itemsize)


def _tokenizer(files: ModelFiles, arch: Architecture) -> Tokenizer:
    tokenizer = Tokenizer(files)
    if tokenizer.size > arch.vocab:
        raise UserError(f"The tokenizer has {tokenizer.size} ids, but the model's vocab_size is {arch.vocab}.")
    return tokenizer
