"""Chooses how the policy's forward and backward passes run. Whoever gets them sees only a `Passes`."""

import functools

from jax.sharding import Mesh

from ripo_jax.core.reuse import reused
from ripo_jax.learner.layerwise import Layerwise
from ripo_jax.learner.passes import Compute, Passes, read_scores
from ripo_jax.models import head
from ripo_jax.models.architecture import Architecture


@reused
def policy_passes(arch: Architecture, mesh: Mesh, compute: Compute, distribution: head.Distribution) -> Passes:
    if compute.layerwise:
        return Layerwise(arch, mesh, compute, distribution)
    return Passes(arch, mesh, compute, functools.partial(read_scores, distribution, compute))
