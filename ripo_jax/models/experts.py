"""A mixture of experts in the place of a layer's MLP. No token is dropped, however uneven the routing.

Axes: B rows, T tokens, E embedding, X experts, A active experts. A token's choice of one expert is a visit. Visits are
sorted by expert, so that one grouped product serves them all. Each device computes the visits to the experts that it
holds, and the devices' results are summed.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from ripo_jax.cluster import sharding
from ripo_jax.models.architecture import Experts
from ripo_jax.models.kernels import grouped
from ripo_jax.models.products import linear

OWN_CHOICE = -1  # in the routes to replay, for a token that has none

Matrices = Mapping[str, jax.Array]  # each is [X, out, in]
Product = Callable[[jax.Array, jax.Array], jax.Array]  # of rows and a stack of matrices
Hidden = Callable[[Product, Matrices, jax.Array], jax.Array]  # one half of the MLP


class Routing(NamedTuple):
    """Where a layer sends its tokens. All are [B, T, A]."""

    preferred: jax.Array  # the experts that the router ranks highest
    used: jax.Array  # those, or the ones that are replayed
    weights: jax.Array  # of the used ones' results


def route(experts: Experts, router: jax.Array, x: jax.Array, replayed: jax.Array | None) -> Routing:
    """A replay fixes which experts a token visits. Their weights are still this router's, so it learns."""
    logits = linear(x, router, jnp.float32)
    by_row = sharding.current_spec(x.shape, "rows", None, None)  # or XLA would gather all rows on every device
    best = sharding.per_device(lambda own: jax.lax.top_k(own, experts.active)[1], by_row, by_row)
    preferred = best(jax.lax.stop_gradient(logits))
    used = preferred if replayed is None else jnp.where(replayed == OWN_CHOICE, preferred, replayed)
    used = checkpoint_name(used, "routes")  # never recomputed, since other rounding could choose other experts

    def of_used(values: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, used, axis=-1)

    weights = jax.nn.softmax(of_used(logits)) if experts.normalised else of_used(jax.nn.softmax(logits))
    return Routing(preferred, used, weights)


def mix(experts: Experts, widen: Hidden, narrow: Hidden, matrices: Matrices, x: jax.Array, to: Routing) -> jax.Array:
    """The weighted sum of `narrow(widen(x))` over each token's experts, for x [B, T, E]. `narrow` is linear.

    In a sampler `matrices` may hold only some of the experts. The other replicas along `fsdp` then have the rest.
    """
    in_replica = len(matrices["gate"])
    replicas = experts.count // in_replica
    by_row = sharding.current_spec(x.shape, "rows", None, None)
    by_expert = sharding.current_spec((in_replica,), "experts")
    on_device = in_replica // sharding.current_ways("experts") if by_expert[0] else in_replica

    def own_part(matrices: Matrices, x: jax.Array, used: jax.Array, weights: jax.Array) -> jax.Array:
        """What this device's experts add. `used` counts from the first of them."""
        visits = _Visits.of(used.reshape(-1, experts.active), on_device)
        product = functools.partial(grouped.product, sizes=visits.sizes, share=on_device / experts.count)
        hidden = widen(product, matrices, _spread(x.reshape(-1, x.shape[-1]), visits))
        hidden *= weights.ravel().at[visits.order].get(unique_indices=True)[:, None].astype(x.dtype)
        return _summed(narrow(product, matrices, hidden), visits).reshape(x.shape)

    def part(matrices: Matrices, first: jax.Array, x: jax.Array, used: jax.Array, weights: jax.Array) -> jax.Array:
        """`first` is the number, within its replica, of this device's first expert."""
        if replicas == 1:
            return own_part(matrices, x, used - first, weights)[None]
        # Each replica gets the tokens of all, with the experts numbered from its own first one.
        x, weights = (jax.lax.all_gather(y, "fsdp", tiled=True) for y in (x, weights))
        for_each = jnp.concatenate([used - r * in_replica for r in range(replicas)])
        used = jax.lax.all_to_all(for_each, "fsdp", 0, 0, tiled=True)
        return jax.lax.psum_scatter(own_part(matrices, x, used - first, weights), "fsdp", tiled=True)[None]

    inputs = (by_expert, by_expert, by_row, by_row, by_row)
    parts = sharding.per_device(part, inputs, PartitionSpec(by_expert[0], *by_row))
    return parts(matrices, jnp.arange(0, in_replica, on_device), x, to.used, to.weights).sum(axis=0)


class _Visits(NamedTuple):
    """The visits of N tokens, sorted by expert. Those to another device's experts come last."""

    order: jax.Array  # [N × A] the visit at each place
    places: jax.Array  # [N, A] the place of each visit
    sizes: jax.Array  # [X] how many each of this device's experts gets

    @classmethod
    def of(cls, used: jax.Array, held: int) -> "_Visits":
        expert = jnp.where((used >= 0) & (used < held), used, held).ravel()
        order = jnp.argsort(expert)
        sizes = jnp.sum(expert[:, None] == jnp.arange(held), axis=0, dtype=jnp.int32)
        return cls(order, jnp.argsort(order).reshape(used.shape), sizes)


# Each of these two is the other's transpose. Left to JAX, their gradients would be scatters, which are slow, and on a
# GPU add in no fixed order.


@jax.custom_vjp
def _spread(x: jax.Array, visits: _Visits) -> jax.Array:
    """From a row for each token to a row for each visit."""
    return x[visits.order // visits.places.shape[1]]


@jax.custom_vjp
def _summed(y: jax.Array, visits: _Visits) -> jax.Array:
    """From a row for each visit to their sum for each token."""
    return y[visits.places].sum(axis=1)


_spread.defvjp(lambda x, visits: (_spread(x, visits), visits), lambda visits, d: (_summed(d, visits), None))
_summed.defvjp(lambda y, visits: (_summed(y, visits), visits), lambda visits, d: (_spread(d, visits), None))
