"""The table of a model's weights, and loading them from safetensors straight into their shards."""

import contextlib
import functools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import DTypeLike

from ripo_jax.cluster import sharding
from ripo_jax.core import watchdog
from ripo_jax.core.errors import UserError
from ripo_jax.core.reuse import reused
from ripo_jax.models import adapters, tensor_names
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import MATRICES, MLP, Transformer, Weights, is_trained
from ripo_jax.storage.hub import ModelFiles

_QK_NORMS = ("q_norm", "k_norm")


class Dim(NamedTuple):
    """One axis of a weight: `units` of `width`. A mesh may cut it between units only, so heads stay whole."""

    axis: str | None
    units: int
    width: int = 1


class Weight(NamedTuple):
    """The description of one weight: where it is read from, and its axes."""

    sources: tuple[str, ...]  # its tensors in a Hugging Face checkpoint: none, or all of its stack in order
    dims: tuple[Dim, ...]
    stacked: int  # how many of its first axes count tensors: none, the layers, or the layers and their experts

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.units * dim.width for dim in self.dims)

    def sharding(self, mesh: Mesh | AbstractMesh) -> NamedSharding:
        return sharding.named(mesh, tuple(dim.axis for dim in self.dims), [dim.units for dim in self.dims])


@functools.lru_cache(maxsize=32)  # a large mixture has tens of thousands of tensors
def table(arch: Architecture) -> Mapping[str, Weight]:
    """Every weight of the model, under the name that the transformer and our checkpoints use."""
    embed = Dim("embed", arch.embed)
    vocab = Dim("vocab", arch.vocab)
    scale = Dim(None, arch.embed)
    layers = Dim(None, arch.layers)
    names = arch.family.names
    shapes = _of_a_layer(arch)

    def layered(name: str, suffix: str, dims: tuple[Dim, ...]) -> Weight:
        patterns = [f"model.layers.{i}.{names[name]}.{suffix}" for i in range(arch.layers)]
        if not (arch.experts and name in MLP):
            return Weight(tuple(patterns), (layers, *dims), stacked=1)
        sources = tuple(pattern.format(expert=x) for pattern in patterns for x in range(arch.experts.count))
        return Weight(sources, (layers, Dim("experts", arch.experts.count), *dims), stacked=2)

    weights = {"embedding": Weight(("model.embed_tokens.weight",), (vocab, embed), stacked=0)}
    weights |= {name: layered(name, "weight", shapes[name]) for name in names if name not in _QK_NORMS}
    weights["final_norm"] = Weight(("model.norm.weight",), (scale,), stacked=0)
    for name in arch.biased:
        weights[f"{name}_bias"] = layered(name, "bias", (scale,) if name == "out" else shapes[name][:1])
    weights |= {name: layered(name, "weight", shapes[name]) for name in _QK_NORMS if name in names}
    for name in MATRICES if arch.lora_rank else ():
        *stack, outputs, inputs = weights[name].dims
        rank = Dim(None, arch.lora_rank)
        weights[f"{name}_lora_a"] = Weight((), (*stack, rank, inputs), len(stack))
        weights[f"{name}_lora_b"] = Weight((), (*stack, outputs, rank), len(stack))
    if arch.critic:
        weights["head"] = Weight((), (Dim(None, 1), scale), stacked=0)
    elif not arch.tied:
        weights["head"] = Weight(("lm_head.weight",), (vocab, embed), stacked=0)
    return weights


def _of_a_layer(arch: Architecture) -> dict[str, tuple[Dim, ...]]:
    """The axes of each tensor that a layer may have."""
    embed = Dim("embed", arch.embed)
    mlp = Dim(None if arch.experts else "mlp", arch.mlp)  # an expert is never cut between the devices that use it
    heads = Dim("heads", arch.heads, arch.head_dim)
    kv_heads = Dim("heads", arch.kv_heads, arch.head_dim)
    one_head = Dim(None, arch.head_dim)
    norms = ("attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm")
    return {
        **dict.fromkeys(norms, (Dim(None, arch.embed),)),
        "q": (heads, embed),
        "k": (kv_heads, embed),
        "v": (kv_heads, embed),
        "out": (embed, heads),
        "q_norm": (heads if arch.family.norms_span_heads else one_head,),
        "k_norm": (kv_heads if arch.family.norms_span_heads else one_head,),
        "router": (Dim(None, arch.experts.count if arch.experts else 0), embed),
        "gate": (mlp, embed),
        "up": (mlp, embed),
        "down": (embed, mlp),
    }


def count(arch: Architecture) -> int:
    """The number of parameters."""
    return sum(math.prod(weight.shape) for weight in table(arch).values())


def per_device(arch: Architecture, mesh: Mesh | AbstractMesh, names: Container[str] | None = None) -> int:
    """How many parameters of these weights, by default all, each device holds."""
    chosen = [weight for name, weight in table(arch).items() if names is None or name in names]
    return sum(math.prod(weight.sharding(mesh).shard_shape(weight.shape)) for weight in chosen)


def shardings(arch: Architecture, mesh: Mesh) -> Transformer:
    """A model with each weight's sharding in the weight's place."""
    return Transformer(arch, {name: weight.sharding(mesh) for name, weight in table(arch).items()})


def abstract(arch: Architecture, mesh: Mesh, frozen: DTypeLike = jnp.float32) -> Transformer:
    """A model with each weight's shape, type and sharding in its place. Those that learn are float32."""

    def describe(name: str, weight: Weight) -> jax.ShapeDtypeStruct:
        dtype = jnp.float32 if is_trained(arch, name) else frozen
        return jax.ShapeDtypeStruct(weight.shape, dtype, sharding=weight.sharding(mesh))

    return Transformer(arch, {name: describe(name, weight) for name, weight in table(arch).items()})


def load(files: ModelFiles, arch: Architecture, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Transformer:
    """Reads each device's part of each weight, and no more. The model has no adapters yet."""
    with tensors_of(files, arch) as tensors:

        def read(weight: Weight, index: Any) -> np.ndarray:
            if not weight.stacked:
                watchdog.progress()
                return tensors[weight.sources[0]][index].astype(dtype)
            sources = np.reshape(weight.sources, weight.shape[: weight.stacked])[index[: weight.stacked]]
            part = np.empty(weight.sharding(mesh).shard_shape(weight.shape), dtype)
            for place, source in np.ndenumerate(sources):
                watchdog.progress()
                part[place] = tensors[source][index[weight.stacked :]]
            return part

        arrays = {
            name: jax.make_array_from_callback(weight.shape, weight.sharding(mesh), functools.partial(read, weight))
            for name, weight in table(arch).items()
            if weight.sources
        }
    return Transformer(arch, arrays)


def fresh(arch: Architecture, mesh: Mesh, key: jax.Array) -> Weights:
    """The weights that no file supplies. An adapter's product starts at 0, and so does a critic's head."""
    return _maker(arch, mesh)(key) if arch.lora_rank or arch.critic else {}


@reused
def _maker(arch: Architecture, mesh: Mesh) -> Any:
    absent = {name: weight for name, weight in table(arch).items() if not weight.sources}

    def make(key: jax.Array) -> Weights:
        made = {name: jnp.zeros(weight.shape) for name, weight in absent.items()}
        for i, name in enumerate(name for name in absent if name.endswith("_lora_a")):
            bound = absent[name].shape[-1] ** -0.5
            made[name] = jax.random.uniform(jax.random.fold_in(key, i), absent[name].shape, minval=-bound, maxval=bound)
        return made

    return jax.jit(make, out_shardings={name: w.sharding(mesh) for name, w in absent.items()})


@contextlib.contextmanager
def tensors_of(files: ModelFiles, arch: Architecture) -> Iterator[dict[str, Any]]:
    """A lazy view of each of the model's tensors by name, with any adapter merged, once they are known to fit."""
    with contextlib.ExitStack() as stack:
        if files.adapter:
            adapters.check(files.adapter, files.path)
            if not files.find(adapters.FILE):
                raise adapters.refusal(files.path, f"it has no {adapters.FILE}")
        tensors = tensor_names.usual(_open(map(files.require, files.shards()), stack))
        if files.adapter:
            adapter = _open([files.require(adapters.FILE)], stack)
            tensors = adapters.merged(tensors, adapter, files.adapter, arch.tied, files.path)
        _check(tensors, arch, files.path)
        yield tensors


def verify(files: ModelFiles, arch: Architecture) -> None:
    """Fetches the model's files and checks their tensors, without loading any."""
    with tensors_of(files, arch):
        pass


def _open(paths: Iterable[Path], stack: contextlib.ExitStack) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in paths:
        try:
            reader = stack.enter_context(safetensors.safe_open(path, "numpy"))
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). Fetch it again.") from error
        tensors |= {name: reader.get_slice(name) for name in reader.keys()}  # noqa: SIM118
    return tensors


def _check(tensors: dict[str, Any], arch: Architecture, model: str) -> None:
    wanted = {source: w.shape[w.stacked :] for w in table(arch).values() for source in w.sources}
    # Older exports keep RoPE's frequencies, and some keep a tied head's second copy.
    redundant = {name for name in tensors if name.endswith("rotary_emb.inv_freq")}
    head = tensors.get("lm_head.weight")
    embedding = tensors.get("model.embed_tokens.weight")
    if arch.tied and head and embedding and np.array_equal(head[:], embedding[:]):
        redundant.add("lm_head.weight")
    faults = [f"{name} is missing" for name in wanted if name not in tensors]
    for name, tensor in tensors.items():
        shape = tuple(tensor.get_shape())
        if name not in wanted:
            if name not in redundant:
                faults.append(f"{name} is unexpected")
        elif shape != wanted[name]:
            faults.append(f"{name} has shape {shape}, not {wanted[name]}")
        elif tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            faults.append(f"{name} is quantised as {tensor.get_dtype()}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"The weights of {model} do not fit its config.json: {'; '.join(faults[:3])}{more}.")
