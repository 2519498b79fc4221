"""Folders that are made once from a file, and kept in the user's cache."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from ripo_jax import storage
from ripo_jax.errors import UserError


def folder(kind: str, file: str, build: Callable[[Path], None]) -> Path:
    """The folder for the file's present bytes. `build` fills it under another name, so one that exists is whole."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ripo_jax" / kind
    digest = _digest(file)
    done, draft = home / digest, home / f"{digest}.draft"
    try:
        if not done.exists():
            home.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(home / f"{digest}.lock"):
                if not done.exists():
                    try:
                        shutil.rmtree(draft, ignore_errors=True)  # a killed process left it
                        draft.mkdir()
                        build(draft)
                        if _digest(file) != digest:
                            raise UserError(f"{file} changed while it was read. Try again once it is written.")
                        draft.rename(done)
                    finally:
                        shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {home}: {error.strerror or error}. Set XDG_CACHE_HOME to a writable folder with room."
        ) from error
    return done


def _digest(file: str) -> str:
    path = storage.path(file)
    with storage.explained(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]  # type: ignore[arg-type]
