"""Writes a trained model as a Hugging Face folder, one weight at a time and without any accelerator."""

import contextlib
import dataclasses
import gc
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from ripo_jax import config as configs
from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.models import families, identity, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.tokenizer import TOOL_TEMPLATE, Tokenizer
from ripo_jax.planning.layout import architecture
from ripo_jax.storage import locks, records
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import checkpoints

_log = logging.getLogger(__name__)
Trained = Callable[[str], np.ndarray]  # a weight that learns, by its name

SHARD_BYTES = 2 * 10**9
_UNFINISHED = "export.unfinished"
_COPIED = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)


def export(
    workdir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    step: int | None = None,
    dtype: str = "float32",
    model: str | None = None,
) -> int:
    """Exports a step, by default the newest, and returns its number. `model` says where `model.path` is now."""
    run = storage.path(workdir)
    record = records.read_record(run)
    saved = checkpoints.find(run, step)
    folder = storage.path(out)
    with storage.explained(folder):
        _leftovers(folder)  # before the model's files are fetched
    write(folder, configs.stored(record["config"]), identity.of_run(record, model), saved.weight, dtype)
    return saved.step


def write(out: str | os.PathLike[str], config: configs.Config, files: ModelFiles, trained: Trained, dtype: str) -> None:
    """Writes the model of `files`, with the weights that `trained` gives."""
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    folder = storage.path(out)
    with storage.explained(folder):
        _leftovers(folder)
    settings = families.text_settings(files.json("config.json", required=True))
    tokenizer = Tokenizer(files)
    arch = architecture(config, settings)

    with contextlib.ExitStack() as stack:
        base = stack.enter_context(weights.tensors_of(files, arch)) if arch.lora_rank else {}
        stack.enter_context(storage.explained(folder))
        stack.callback(locks.acquire(folder).release)  # every host of a pod may be running this
        for name in _leftovers(folder):
            (folder / name).unlink()
        storage.replace(folder / _UNFINISHED, "")
        _write_weights(folder, arch, jnp.dtype(dtype), lambda name: _tensors(arch, name, trained, base))
        for name in _COPIED:
            if source := files.find(name):
                (folder / name).write_bytes(source.read_bytes())
        if files.find("chat_template.jinja") and (source := files.find(TOOL_TEMPLATE)):
            (folder / TOOL_TEMPLATE).parent.mkdir(exist_ok=True)
            (folder / TOOL_TEMPLATE).write_bytes(source.read_bytes())
        if not (files.find("chat_template.jinja") or files.json("tokenizer_config.json").get("chat_template")):
            storage.replace(folder / "chat_template.jinja", tokenizer.template.source)
        generation = _generation(config, files.json("generation_config.json"), tokenizer.stop_ids)
        _write_json(folder / "generation_config.json", generation)
        _write_json(folder / "config.json", settings | {"dtype": dtype, "torch_dtype": dtype})
        (folder / _UNFINISHED).unlink()


def _generation(config: configs.Config, original: dict[str, Any], stop_ids: tuple[int, ...]) -> dict[str, Any]:
    """How the run sampled in evaluation, or else in training. The original's limits and penalties never applied."""
    evaluated = bool(config.eval_sources)
    how = config.eval if evaluated else config.rollout
    settings = {key: value for key, value in original.items() if key.endswith("_token_id") or key == "use_cache"}
    settings["eos_token_id"] = list(stop_ids)
    settings["max_new_tokens"] = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
    settings["do_sample"] = how.temperature > 0
    if how.temperature:  # without a top_k, transformers takes 50
        settings |= {
            "temperature": how.temperature,
            "top_p": how.top_p,
            "top_k": 0 if evaluated else config.rollout.top_k,
        }
    return settings


def _leftovers(folder: epath.Path) -> list[str]:
    """The weights that an interrupted export left. Any other folder that holds something is refused."""
    present = set(storage.names(folder)) - locks.FILES
    if present and _UNFINISHED not in present:
        raise UserError(f"{folder} is not empty. Export to a new folder.")
    return [name for name in present if name.startswith("model") and ".safetensors" in name]


def _tensors(arch: Architecture, name: str, trained: Trained, base: dict[str, Any]) -> Iterator[np.ndarray]:
    """A weight's float32 tensors, in the order of its sources, with any adapter merged."""
    table = weights.table(arch)
    if not arch.lora_rank:
        if table[name].stacked > 1:  # all experts' matrices are tens of GB, and orbax leaves the last ones in a cycle
            gc.collect()
        whole = trained(name)
        if whole.shape != table[name].shape:
            raise UserError(f"The checkpoint's {name} is {whole.shape}, but the model's is {table[name].shape}.")
        yield from map(np.copy, _unstacked(table[name], whole))  # a view would keep the whole beside the next
    elif f"{name}_lora_a" in table:
        factors = (_unstacked(table[name], trained(f"{name}_lora_{letter}")) for letter in "ab")
        for source, a, b in zip(table[name].sources, *factors, strict=True):
            yield base[source][:].astype(np.float32) + arch.lora_alpha / arch.lora_rank * (b @ a)
    else:
        yield from (base[source][:] for source in table[name].sources)


def _unstacked(weight: weights.Weight, whole: np.ndarray) -> np.ndarray:
    """With one axis for all its tensors."""
    return whole.reshape(-1, *whole.shape[weight.stacked :])


def _write_weights(
    folder: epath.Path, arch: Architecture, dtype: np.dtype, tensors: Callable[[str], Iterator[np.ndarray]]
) -> None:
    table = weights.table(dataclasses.replace(arch, lora_rank=0))
    shards: list[list[str]] = [[]]
    size = total = 0
    for weight in table.values():
        for source in weight.sources:
            needed = math.prod(weight.shape[weight.stacked :]) * dtype.itemsize
            if size and size + needed > SHARD_BYTES:
                shards.append([])
                size = 0
            shards[-1].append(source)
            size = size + needed
            total = total + needed

    stream = (np.ascontiguousarray(x, dtype) for name in table for x in tensors(name))
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    names = names if len(shards) > 1 else ["model.safetensors"]
    for name, sources in zip(names, shards, strict=True):
        _log.info("Writing %s.", folder / name)
        (folder / name).write_bytes(safetensors.numpy.save({key: next(stream) for key in sources}, {"format": "pt"}))
    if len(shards) > 1:
        where = {source: name for name, sources in zip(names, shards, strict=True) for source in sources}
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": where})


def _write_json(file: epath.Path, value: Any) -> None:
    storage.replace(file, json.dumps(value, indent=2) + "\n")


if __name__ == "__main__":  # for `storage.run_models`
    try:
        export(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    except UserError as error:
        sys.exit(str(error))
