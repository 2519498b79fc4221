"""Paths that may be local or in a Google Cloud Storage bucket."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import fsspec.config
from etils import epath

from ripo_jax.errors import UserError

# Other hosts and other runs write to the bucket too, so a listing must never be remembered.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def path(text: str | os.PathLike[str]) -> epath.Path:
    """A local path becomes absolute."""
    text = os.fspath(text)
    if text.startswith("gs://"):
        return epath.Path(text)
    if "://" in text:
        raise UserError(f"{text} is neither a local path nor one that begins with gs://.")
    return epath.Path(Path(text).expanduser().resolve())


def in_bucket(file: epath.Path) -> bool:
    return str(file).startswith("gs://")


def replace(file: epath.Path, text: str) -> None:
    """A kill leaves the old file or the new one, never a part. In a bucket that holds for any write."""
    draft = file if in_bucket(file) else file.with_suffix(".tmp")
    draft.write_bytes(text.encode())
    if draft != file:
        draft.replace(file)


def append(file: epath.Path, data: bytes) -> None:
    """An object in a bucket cannot grow, so there it is written anew."""
    if in_bucket(file):
        file.write_bytes((file.read_bytes() if file.exists() else b"") + data)
    else:
        with Path(file).open("ab") as stream:
            stream.write(data)


def names(folder: epath.Path) -> list[str]:
    """What a folder holds; nothing if it does not exist."""
    return [child.name for child in folder.iterdir()] if folder.is_dir() else []


def move(file: epath.Path, to: epath.Path) -> None:
    if in_bucket(file):  # where the new folder does not exist until it holds something, which `replace` insists on
        to.write_bytes(file.read_bytes())
        file.unlink()
    else:
        file.replace(to)


def remove(folder: epath.Path) -> None:
    if folder.exists():
        folder.rmtree()


@contextlib.contextmanager
def explained(place: epath.Path) -> Iterator[None]:
    """Turns a failure of the disk or the bucket into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the bucket's clients share no narrower class
        if not isinstance(error, OSError) and not in_bucket(place):
            raise
        hint = "\nCheck that the bucket exists and that this machine's account may read and write its objects."
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300] or type(error).__name__
        raise UserError(f"Cannot use {place}: {cause}.{hint if in_bucket(place) else ''}") from error
