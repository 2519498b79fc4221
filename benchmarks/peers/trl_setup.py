"""What every run of TRL's GRPOTrainer here has in common, in the peers' environment."""

import importlib.metadata
from typing import Any

import trl

VERSIONS = {name: importlib.metadata.version(name) for name in ("trl", "transformers", "torch")}


def config(workdir: str, **settings: Any) -> Any:
    """A `GRPOConfig` for float32 on a CPU, at a constant learning rate. It saves and reports nothing."""
    return trl.GRPOConfig(
        workdir,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,  # the default pads every row to 128 tokens, also on a CPU
        lr_scheduler_type="constant",
        max_steps=1_000_000,  # the process is ended when it has taken its steps
        save_strategy="no",
        report_to="none",
        **settings,
    )
