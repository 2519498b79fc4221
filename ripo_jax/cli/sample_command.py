"""The `sample` command."""

import json
import unicodedata
from argparse import Namespace

from ripo_jax import config_files, storage
from ripo_jax.cli import compilation_cache
from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.storage import records
from ripo_jax.training import policy


def sample(given: Namespace) -> None:
    how = {key: getattr(given, key) for key in ("max_new_tokens", "temperature", "top_p", "seed")}
    policy.check_settings(given.samples, **how)
    hardware.claim_gpu_memory()
    compilation_cache.use()
    answers = _policy(given).sample(given.prompts, given.samples, **how)
    blocks = []
    for prompt, samples in zip(given.prompts, answers, strict=True):
        for one in samples:
            if given.json:
                print(json.dumps({"prompt": prompt, "response": one.text, "finished": one.finished}))
            else:
                cut = "" if one.finished else f"\n[cut off after {len(one.tokens)} tokens]"
                blocks.append(_printable(f"> {prompt}\n{one.text}{cut}"))
    if blocks:
        print("\n\n".join(blocks))


def _policy(given: Namespace) -> policy.Policy:
    if bool(given.config) == bool(given.workdir):
        raise UserError("sample needs --workdir=RUN for a run's checkpoint, or --config for that config's model.")
    if given.config:
        if given.step is not None or given.model:
            raise UserError("--step and --model need --workdir=RUN.")
        return policy.of_config(config_files.load(given.config, given.overrides))
    if other := given.overrides.keys() - {"task.system_prompt"}:
        raise UserError(f"With --workdir, sample takes --config.task.system_prompt, but not --config.{min(other)}.")
    if given.step is not None and given.step < 0:
        raise UserError("--step counts from 0.")
    records.read_record(storage.path(given.workdir))  # or any other folder would be tried as a model
    system_prompt = given.overrides.get("task.system_prompt")
    return policy.load_policy(given.workdir, step=given.step, system_prompt=system_prompt, model=given.model)


def _printable(text: str) -> str:
    """A model can write escape sequences, which a terminal would obey."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
