"""Folders that are made once, and kept in the user's cache."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from ripo_jax.core.errors import UserError


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ripo_jax"


def folder(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    """A folder in the cache, made on first use. `build` fills it under another name, so one that exists is whole."""
    parent = home() / kind
    done = parent / name
    draft = parent / f"{name}.draft"
    try:
        if not done.exists():
            parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(parent / f"{name}.lock"):
                if not done.exists():
                    try:
                        shutil.rmtree(draft, ignore_errors=True)  # a killed process left it
                        draft.mkdir()
                        build(draft)
                        draft.rename(done)
                    finally:
                        shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {parent}: {error.strerror or error}. Set XDG_CACHE_HOME to a writable folder with room."
        ) from error
    return done
