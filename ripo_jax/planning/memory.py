"""A device's memory during a run, by arithmetic alone. `plan --topology` sets the compiler's figures beside it."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from ripo_jax.cluster import sharding
from ripo_jax.learner.optimizer import state_bytes
from ripo_jax.learner.passes import Compute
from ripo_jax.learner.update_rules import UpdateRule
from ripo_jax.models import backends, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import MATRICES, is_trained
from ripo_jax.sampler import lookup, replicas
from ripo_jax.sampler.sizes import Sizes, token_bytes
from ripo_jax.sampler.speculation import Speculation


@dataclasses.dataclass(frozen=True)
class Memory:
    """An estimate of a run's memory. Every figure is in bytes on one device."""

    arch: Architecture
    mesh: AbstractMesh
    dtype: DTypeLike
    critic: bool
    reference: bool
    rule: UpdateRule

    def resident(self) -> dict[str, int]:
        """What stays for the whole run."""
        whole = weights.per_device(self.arch, self.mesh)
        trained = self._trained(self.arch)
        parts = {"weights": 4 * trained + self._width * (whole - trained)}
        parts["optimizer"] = state_bytes(self.arch, self.mesh, self.rule)
        if self.critic:
            critic = dataclasses.replace(self.arch, critic=True)
            parts["critic"] = self.trained_bytes(critic=True) + state_bytes(critic, self.mesh, self.rule)
        if self.reference and not self.arch.lora_rank:
            parts["reference"] = self._width * whole
        return parts

    def trained_bytes(self, critic: bool = False) -> int:
        """Of the policy's weights that learn, or the critic's."""
        return 4 * self._trained(dataclasses.replace(self.arch, critic=critic))

    def rollout(self, sizes: Sizes, speculation: Speculation) -> dict[str, int]:
        """What sampling adds."""
        arch = self.arch
        prefill = sizes.prefill_rows * sizes.page_size
        rows, proposals = speculation.widest(sizes)
        logits = 2 * 4 * max(sizes.slots, rows * (1 + proposals)) * arch.vocab // sizes.tensor
        table = 4 * lookup.entries(sizes.pages * sizes.page_size) if proposals else 0
        layer = (
            prefill
            * self._width
            * (4 * arch.embed + 2 * self._mlp(sizes.tensor, sizes.spread) + self._visits(sizes.spread))
        )
        return {
            "sampler copy": self._width * replicas.per_device(arch, sizes.tensor, sizes.spread),
            "cache": sizes.pages * sizes.page_size * token_bytes(arch, self.dtype, sizes.tensor),
            "activations": max(logits, layer) + table,
        }

    def update(self, compute: Compute, length: int) -> dict[str, int]:
        """What the backward pass over rows of this length adds."""
        arch = self.arch
        width = self._width
        tensor = self.mesh.shape["tensor"]
        heads = arch.head_dim * (arch.heads if arch.heads % tensor else arch.heads // tensor)
        kv = token_bytes(arch, self.dtype, tensor) // (arch.layers * width)
        mlp = self._mlp(tensor)
        vocab = arch.vocab // tensor

        # For each token and layer: its input, and without full recomputation the results of its products.
        products = 2 * heads + kv + 2 * mlp + arch.embed // tensor
        products += arch.embed // tensor * ("mlp_out_norm" in arch.family.names)
        kept = arch.embed // tensor + {"full": 0, "light": 1, "off": 3}[compute.remat(length)] * products
        kept += self._visits() * (compute.remat(length) == "off")
        # The peak is in the head's backward pass or in a layer's, when the layers' new gradient exists too.
        matrices = 0 if arch.lora_rank else weights.per_device(arch, self.mesh, MATRICES)
        gathered = weights.per_device(arch, sharding.abstract_mesh((1, 1, tensor)), MATRICES) // arch.layers
        head = vocab * (arch.embed * (width + 4 * (not arch.lora_rank)) + compute.head_chunk(length) * (4 + width))
        head += 3 * length * arch.embed * width
        layer = width * (matrices + 2 * gathered + length * (4 * mlp + 4 * heads + 4 * arch.embed))
        if arch.experts:  # one matrix's gradient is summed in float32
            layer += 2 * width * length * self._visits() + 4 * gathered // 3 * (not arch.lora_rank)
        if compute.attention == backends.XLA:
            layer += 3 * 4 * (heads // arch.head_dim) * 512 * min(length, 512)
        cast = width * matrices * (width < 4)
        return {
            "gradient": 4 * self._trained(arch),
            "activations": arch.layers * length * kept * width + cast + max(head, layer),
        }

    def _mlp(self, tensor: int, spread: int = 1) -> int:
        """The MLP's width for one token on one device. With experts there is room for all visits to come to it."""
        experts = self.arch.experts
        return spread * experts.active * self.arch.mlp if experts else self.arch.mlp // tensor

    def _visits(self, spread: int = 1) -> int:
        """What goes into a token's experts and comes out of them."""
        experts = self.arch.experts
        return 2 * spread * experts.active * self.arch.embed if experts else 0

    @property
    def _width(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    def _trained(self, arch: Architecture) -> int:
        return weights.per_device(arch, self.mesh, [name for name in weights.table(arch) if is_trained(arch, name)])
