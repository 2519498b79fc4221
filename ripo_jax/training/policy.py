"""A model, or a run's checkpoint, loaded to sample from."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ripo_jax import config as configs
from ripo_jax import storage
from ripo_jax.cluster import hardware
from ripo_jax.core import fields
from ripo_jax.core.errors import UserError
from ripo_jax.models import backends, identity
from ripo_jax.models.chat import Messages
from ripo_jax.models.transformer import Transformer
from ripo_jax.sampler import sizes
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.storage import records
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import checkpoints
from ripo_jax.training.saved import SavedModel

_ONE_PROMPT = "sample takes a list of prompts. For a single one, pass [prompt]."


@dataclasses.dataclass(frozen=True)
class Sample:
    text: str  # without the stop token
    tokens: np.ndarray  # [n] with the stop token, if there was one
    logp: np.ndarray  # [n] under the whole distribution at the temperature, or at 1 when greedy
    finished: bool  # ended by the model and not by the limit


class Policy:
    """`load_policy` makes one. Only `sample` is public."""

    def __init__(self, model: Transformer, saved: SavedModel, system_prompt: str) -> None:
        self._model = model
        self._saved = saved
        self._system_prompt = system_prompt
        self._sampler = functools.lru_cache(4)(Sampler)  # each holds its compiled programs

    def sample(
        self,
        prompts: Iterable[str | Messages],
        samples: int = 1,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[list[Sample]]:
        """So many answers to each prompt, which is a user's turn or a list of messages. Temperature 0 is greedy."""
        if isinstance(prompts, str | Mapping):
            raise UserError(_ONE_PROMPT)
        chats = list(map(_chat, prompts))
        tokenizer = self._saved.tokenizer
        how = fields.build(configs.Eval, {"samples": samples, "temperature": temperature, "top_p": top_p})
        max_new_tokens = fields.convert(max_new_tokens, fields.Count, "max_new_tokens")
        key = jax.random.key(fields.convert(seed, fields.Whole, "seed"))
        tokens = [tokenizer.prompt(chat, self._system_prompt)[1] for chat in chats]
        if not tokens:
            return []
        sampler = self._sampler_for(how, len(tokens) * how.samples, max(map(len, tokens)) + max_new_tokens)
        return [
            [Sample(tokenizer.response(x.tokens.tolist()), x.tokens, x.logp, x.finished) for x in group]
            for group in sampler.generate(self._model, tokens, how.samples, max_new_tokens, key)
        ]

    def _sampler_for(self, how: configs.Eval, answers: int, longest: int) -> Sampler:
        """Sizes are rounded up to powers of 2, so that calls share their programs."""
        arch = self._saved.arch
        dtype = self._saved.dtype
        mesh = self._saved.mesh
        tokenizer = self._saved.tokenizer
        if longest > arch.max_positions:
            raise UserError(f"A prompt and max_new_tokens take {longest} tokens; the context is {arch.max_positions}.")
        answers, longest = (1 << (n - 1).bit_length() for n in (answers, longest))
        machines = hardware.present([*mesh.devices.flat])
        resident = self._saved.resident
        chosen = sizes.choose(arch, machines, dtype, answers=answers, max_tokens=longest, resident=resident)
        sampling = Sampling(tokenizer.size, tokenizer.stop_ids, how.temperature, how.top_p)
        attention = backends.choose("rollout", "auto", machines.chip, arch.head_dim, dtype)
        return self._sampler(arch, mesh, dtype, sampling, chosen, attention)


def _chat(prompt: Any) -> Messages:
    if isinstance(prompt, Mapping):
        raise UserError(_ONE_PROMPT)
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(chat, list | tuple) and chat and all(map(_is_message, chat))):
        raise UserError(f"A prompt is a text, or a list of messages with a role and content, not {prompt!r:.200}.")
    return list(chat)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def load_policy(
    source: str | os.PathLike[str],
    *,
    step: int | None = None,
    system_prompt: str | None = None,
    model: str | None = None,
) -> Policy:
    """From what `model.path` takes, or from a run's folder: its newest checkpoint, or that of `step`.

    `system_prompt` is as in `task.system_prompt`. By default it is the run's own. `model` says where a run's
    `model.path` is now. The policy takes all devices.
    """
    if jax.process_count() > 1:
        raise UserError("load_policy works on one host. On several, use evaluate.")
    run = storage.path(source)
    is_run = storage.in_bucket(run) or storage.exists(run / "metrics.jsonl")
    if step is not None and not is_run:
        raise UserError(f"{source} is not the folder of a run, so it has no step {step}.")
    record = records.read_record(run) if is_run else {}
    config = configs.stored(record["config"]) if is_run else configs.Config(model=configs.Model(os.fspath(source)))
    try:
        saved = SavedModel(
            config, identity.of_run(record, model) if is_run else ModelFiles(config.model.path), jax.devices()
        )
    except UserError as error:
        if is_run:
            raise
        raise UserError(f"{source} is not the folder of a run, so it was tried as a model.\n{error}") from error
    loaded = saved.load(run, checkpoints.find(run).step if is_run and step is None else step or 0)
    return Policy(loaded, saved, config.task.system_prompt if system_prompt is None else system_prompt)
