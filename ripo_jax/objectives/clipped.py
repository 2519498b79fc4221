"""The clipped surrogate. RIPO, GRPO and their kin are choices of its advantage, ratio, bounds and aggregation."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ripo_jax.errors import UserError
from ripo_jax.fields import AboveOne, Count, NonNegative, Positive, Share
from ripo_jax.objectives import advantages, bounds, critic, divergences
from ripo_jax.objectives.averages import answer_mean, mean, share
from ripo_jax.objectives.base import Cuts, Metrics, Objective, require_two_values
from ripo_jax.objectives.batch import Batch

_DEFAULT_EPS = {"fixed": (0.2, 0.2), "dapo": (0.2, 0.28), "dcpo": (0.16, 0.2)}


@dataclasses.dataclass(frozen=True)
class Clipped(Objective):
    """With r = exp(logp − old), advantage A and ratio bounds (lo, hi):

    z = −min(r·A, clip(r, lo, hi)·A), and at most −dual_clip·A where A < 0
    L = aggregate(z) + kl_coef·token_mean(k3(ref − logp)) − entropy_coef·token_mean(H)
    """

    advantage: Literal["group_std", "group_centred", "smoothed", "balanced", "gae"] = "group_std"
    std_eps: NonNegative = 1e-6
    gamma: Share = 1.0
    lam: Share = 1.0
    value_clip: Positive | None = 0.5
    overlong_factor: NonNegative = 0.0  # above 0, a 0/1 reward R becomes 2R − 1 + the overlong penalty
    overlong_buffer: Count | None = None  # none: a fifth of max_len, as in DAPO's recipe
    max_len: Count | None = None  # none: the generation limit

    ratio: Literal["token", "sequence", "geometric"] = "token"  # the answer's mean log-ratio, before or after clipping

    clip: Literal["fixed", "dapo", "dcpo", "ripo", "log"] = "fixed"  # dapo is fixed, with its own default eps
    eps_low: NonNegative | Literal["default"] = 0.2  # default: the clip's own
    eps_high: NonNegative | Literal["default"] = 0.2
    eps: NonNegative = 0.4
    delta_low: Positive = 0.05
    delta_high: Positive = 0.05
    floor: Share | None = 0.5
    ceiling: AboveOne | None = 10.0
    dual_clip: AboveOne | None = None
    beta_low: Positive | None = None  # GPPO: a token held at a bound keeps β times the gradient that it had there
    beta_high: Positive | None = None
    rate: Share = 0.0  # Clip-Cov: the share of tokens to drop
    cov_low: float = 1.0
    cov_high: float = 5.0

    agg: Literal["token_mean", "seq_mean", "fixed_len"] = "seq_mean"
    kl_coef: NonNegative = 0.0
    entropy_coef: float = 0.0

    def bounds(self, old_logp: jax.Array) -> bounds.Bounds:
        if self.clip == "ripo":
            return bounds.ripo(old_logp, self.delta_low, self.delta_high, self.floor, self.ceiling)
        if self.clip == "log":
            return math.exp(-self.eps), math.exp(self.eps)
        low = _DEFAULT_EPS[self.clip][0] if self.eps_low == "default" else self.eps_low
        high = _DEFAULT_EPS[self.clip][1] if self.eps_high == "default" else self.eps_high
        return bounds.dcpo(old_logp, low, high, self.ceiling) if self.clip == "dcpo" else (1 - low, 1 + high)

    def group(self, logp: jax.Array, group: Batch) -> tuple[jax.Array, Cuts]:
        """z for one group, [G, T]."""
        advantage, old = group.required("advantages").reshape(len(logp), -1), group.old_logp
        ratio = divergences.ratio(logp, old)
        if self.ratio == "sequence":
            ratio, old = jnp.exp(jnp.minimum(answer_mean(logp - old, group.mask), 10)), answer_mean(old, group.mask)
        (low, high), dual = self.bounds(old), self.dual_clip or jnp.inf
        cuts = Cuts((advantage < 0) & (ratio < low), (advantage > 0) & (ratio > high), (advantage < 0) & (ratio > dual))
        held = jnp.select(cuts, [low, high, dual], ratio)
        for cut, beta in ((cuts.low, self.beta_low), (cuts.high, self.beta_high)):
            if beta:  # the exponential is 1, and so is its derivative
                held *= jnp.where(cut, beta * jnp.exp(logp - jax.lax.stop_gradient(logp)), 1)
        if self.ratio == "geometric":
            held = jnp.exp(answer_mean(jnp.log(held), group.mask))
        return -advantage * held, cuts

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        z, cuts = jax.vmap(self.group)(logp, batch.groups())
        metrics = {f"clipped_{name}": share(cut, batch.mask) for name, cut in cuts._asdict().items()}
        if self.rate:
            dropped = _draw(self.candidates(logp, batch), jnp.floor(self.rate * batch.mask.sum()), batch.key)
            z, metrics["dropped_share"] = jnp.where(dropped, 0, z), share(dropped, batch.mask)
        loss = self._aggregate(z, batch)
        if self.kl_coef:
            metrics["kl_ref"] = mean(divergences.capped_k3(batch.required("ref_logp") - logp), batch.mask)
            loss += self.kl_coef * metrics["kl_ref"]
        if self.entropy_coef:
            loss -= self.entropy_coef * mean(batch.required("entropy"), batch.mask)
        return loss, metrics

    def _aggregate(self, z: jax.Array, batch: Batch) -> jax.Array:
        if self.agg == "token_mean":
            return mean(z, batch.mask)
        if self.agg == "seq_mean":
            return mean(mean(z, batch.mask, axis=-1), batch.present)
        return mean(jnp.where(batch.mask, z, 0).sum(-1), batch.present) / (self.max_len or batch.required("max_len"))

    def candidates(self, logp: jax.Array, batch: Batch) -> jax.Array:
        """The tokens that Clip-Cov may drop: unclipped, with a covariance of advantage and log-prob within bounds."""
        advantage = batch.required("advantages").reshape(*logp.shape[:2], -1)
        covariance = (advantage - mean(advantage, batch.mask)) * (logp - mean(logp, batch.mask))
        low, high, _ = self.cuts(logp, batch)
        return batch.mask & ~low & ~high & (self.cov_low < covariance) & (covariance < self.cov_high)

    def prepare(self, batch: Batch) -> Batch:
        if batch.advantages is not None:
            return batch
        batch = batch.cleaned(jnp.result_type(batch.old_logp, jnp.float32))
        rewards, present = batch.rewards, batch.present
        if self.overlong_factor and (limit := self.max_len or batch.max_len):
            lengths, buffer = batch.mask.sum(-1).astype(rewards.dtype), self.overlong_buffer or limit / 5
            if buffer > limit:
                raise UserError(f"objective.overlong_buffer is {buffer}, more than the limit of {limit} new tokens.")
            rewards = 2 * rewards - 1 + advantages.overlong_penalty(lengths, limit, buffer, self.overlong_factor)
        if self.advantage == "gae":
            whitened, returns = critic.gae(rewards, batch.required("values"), batch.mask, self.gamma, self.lam)
            return batch.replace(advantages=whitened, returns=returns)
        if self.advantage == "smoothed":
            return _smooth(batch, rewards)
        if self.advantage == "group_std":
            return batch.replace(
                advantages=jax.vmap(advantages.group_std, (0, 0, None))(rewards, present, self.std_eps)
            )
        function = advantages.balanced if self.advantage == "balanced" else advantages.group_centred
        return batch.replace(advantages=jax.vmap(function)(rewards, present))

    def initial_state(self, problems: int) -> advantages.History | None:
        return advantages.History(*jnp.zeros((3, problems))) if self.advantage == "smoothed" else None

    @property
    def separable(self) -> bool:
        return not self.rate

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def needs_critic(self) -> bool:
        return self.advantage == "gae"

    def idle(self, batch: Batch) -> jax.Array:
        if self.kl_coef or self.entropy_coef or self.rate:
            return ~batch.present
        return (batch.required("advantages").reshape(*batch.rewards.shape, -1) == 0).all(-1)

    def cuts(self, logp: jax.Array, batch: Batch) -> Cuts:
        return jax.vmap(self.group)(logp, batch.groups())[1]

    def unused(self) -> set[str]:
        applies = {
            ("std_eps",): self.advantage == "group_std",
            ("gamma", "lam", "value_clip"): self.advantage == "gae",
            ("overlong_buffer",): self.overlong_factor,
            ("max_len",): self.overlong_factor or self.agg == "fixed_len",
            ("eps_low", "eps_high"): self.clip in _DEFAULT_EPS,
            ("eps",): self.clip == "log",
            ("delta_low", "delta_high", "floor"): self.clip == "ripo",
            ("ceiling",): self.clip in ("ripo", "dcpo"),
            ("cov_low", "cov_high"): self.rate,
        }
        return super().unused().union(*(names for names, used in applies.items() if not used))

    def check_rewards(self, rewards: ArrayLike) -> None:
        if self.advantage == "balanced":
            require_two_values(rewards, "The balanced advantage", "Use another objective.advantage.")
        if self.overlong_factor and np.any(np.abs(np.asarray(rewards) - 0.5) > 0.5):
            raise UserError("The overlong penalty is scaled for rewards from 0 to 1. Set objective.overlong_factor=0.")

    def __post_init__(self) -> None:
        if self.advantage == "gae" and self.ratio != "token":
            raise UserError("objective.advantage=gae credits single tokens, so objective.ratio must be token.")
        if self.advantage == "balanced" and self.overlong_factor:
            raise UserError("objective.advantage=balanced needs two-valued rewards, so overlong_factor must be 0.")


def _smooth(batch: Batch, rewards: jax.Array) -> Batch:
    """DCPO's advantages. Groups go in turn, as two may be of one problem. With no state, each is a first visit."""
    if batch.state is None:
        first = advantages.History(*jnp.zeros((3, len(rewards)), rewards.dtype))
        return batch.replace(advantages=jax.vmap(advantages.smoothed)(first, rewards, batch.present)[0])

    def visit(state: advantages.History, group: tuple[jax.Array, ...]) -> tuple[advantages.History, jax.Array]:
        problem, rewards, present = group
        advantage, history = advantages.smoothed(jax.tree.map(lambda x: x[problem], state), rewards, present)
        return jax.tree.map(lambda x, new: x.at[problem].set(new), state, history), advantage

    state, advantage = jax.lax.scan(visit, batch.state, (batch.required("problems"), rewards, batch.present))
    return batch.replace(advantages=advantage, state=state)


def _draw(candidates: jax.Array, count: jax.Array, key: jax.Array | None) -> jax.Array:
    """`count` of the candidates, but at least one, uniformly and without replacement."""
    order = jax.random.permutation(jax.random.key(0) if key is None else key, candidates.size)
    shuffled = candidates.ravel()[order]
    chosen = shuffled & (jnp.cumsum(shuffled) <= jnp.maximum(count, 1))
    return jnp.zeros_like(chosen).at[order].set(chosen).reshape(candidates.shape)
