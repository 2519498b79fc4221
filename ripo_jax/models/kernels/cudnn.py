"""cuDNN's flash attention for packed rows, on GPUs that the Hopper kernels do not cover.

JAX's public interface to it takes a length for each row, but no segments. In a row of T tokens the n-th longest
segment has at most T / n. So the segments are unpacked by rank into batches of 1 × T, 2 × T/2, 4 × T/4 and so on.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_BATCHES = 5
SEGMENTS = 2**_BATCHES - 1  # at most, in a row


def packed(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array) -> jax.Array:
    """Only for rows in which no prompt is shared. Tokens that see only themselves may be more than `SEGMENTS`."""
    return checkpoint_name(jnp.stack([_one_row(*row) for row in zip(q, k, v, visible_until, strict=True)]), "kept")


def _one_row(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array) -> jax.Array:
    length = len(until)
    opens = until != jnp.pad(until[:-1], (1, 0))
    lengths, starts = jax.lax.top_k(jnp.where(opens, until - jnp.arange(length), 0), SEGMENTS)
    out = jnp.repeat(v, q.shape[1] // v.shape[1], axis=1)
    for count in (2**i for i in range(_BATCHES)):
        ranks = slice(count - 1, 2 * count - 1)
        offsets = jnp.arange(length // count)
        where = jnp.where(offsets < lengths[ranks, None], starts[ranks, None] + offsets, length)
        queries, keys, values = (x.at[where].get(mode="fill", fill_value=0, unique_indices=True) for x in (q, k, v))
        sizes = jnp.maximum(lengths[ranks], 1)
        attended = jax.nn.dot_product_attention(
            *(queries, keys, values),
            is_causal=True,
            query_seq_lengths=sizes,
            key_value_seq_lengths=sizes,
            implementation="cudnn",
        )
        out = out.at[where].set(attended, mode="drop", unique_indices=True)
    return out
