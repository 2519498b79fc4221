"""RIPO's maths recipe on Llama-3.2-3B-Instruct, a gated model: accept its licence and run `hf auth login` first."""

import ml_collections

from ripo_jax.config_files import recipe


def get_config(objective: str = "ripo") -> ml_collections.ConfigDict:
    config = recipe("ripo_qwen", objective)
    config.model.path = "meta-llama/Llama-3.2-3B-Instruct"
    return config
