"""Cached folders that are made from a file."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.storage import cache


def folder(kind: str, file: str, build: Callable[[Path], None]) -> Path:
    """The folder for the file's present bytes."""
    digest = _digest(file)

    def checked(draft: Path) -> None:
        build(draft)
        if _digest(file) != digest:
            raise UserError(f"{file} changed while it was read. Try again once it is written.")

    return cache.folder(kind, digest, checked)


def _digest(file: str) -> str:
    path = storage.path(file)
    with storage.explained(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]  # type: ignore[arg-type]
