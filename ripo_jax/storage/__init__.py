"""Paths that may be local or in a Google Cloud Storage bucket.

Ask `exists`, `is_folder` and `names` here. A path's own `exists` and `is_dir` may answer False when the disk or the
bucket fails, and a run would take that for a fresh start.
"""

import contextlib
import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import fsspec.config
from etils import epath

from ripo_jax.core.errors import UserError

# Other hosts and other runs write to the bucket too, so a listing must never be remembered.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
# Wherever TensorFlow is installed, as on Colab and Kaggle, etils would reach buckets through it instead of gcsfs.
os.environ.setdefault("EPATH_USE_TF", "false")
# These print a traceback for each error that they go on to raise.
for _name in ("gcsfs", "fsspec.prefetcher"):
    logging.getLogger(_name).addFilter(lambda record: not record.exc_info)


def path(text: str | os.PathLike[str]) -> epath.Path:
    """The path that a user typed. A local one becomes absolute."""
    text = os.fspath(text)
    if text.startswith("gs://"):
        return epath.Path(text)
    if "://" in text:
        raise UserError(f"{text} is neither a local path nor one that begins with gs://.")
    return epath.Path(Path(text).expanduser().resolve())


def in_bucket(file: epath.Path) -> bool:
    return str(file).startswith("gs://")


def exists(place: epath.Path) -> bool:
    return _kind(place) is not None


def is_folder(place: epath.Path) -> bool:
    return _kind(place) == "folder"


def _kind(place: epath.Path) -> str | None:
    """Either "folder" or "file". It is None only if the disk or the bucket says that nothing is there."""
    with explained(place):
        try:
            folder = place.stat().is_directory if in_bucket(place) else stat.S_ISDIR(Path(place).stat().st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return None
    return "folder" if folder else "file"


def replace(file: epath.Path, text: str) -> None:
    """Writes a file so that a kill leaves the old one or the new one, never a part, as any write to a bucket does."""
    draft = file if in_bucket(file) else file.with_suffix(".tmp")
    draft.write_bytes(text.encode())
    if draft != file:
        draft.replace(file)


def append(file: epath.Path, data: bytes) -> None:
    """Adds to a file. An object in a bucket cannot grow, so there it is written anew."""
    if in_bucket(file):
        file.write_bytes((file.read_bytes() if exists(file) else b"") + data)
    else:
        with Path(file).open("ab") as stream:
            stream.write(data)


def names(folder: epath.Path) -> list[str]:
    """What a folder holds; nothing if it does not exist."""
    with explained(folder):
        return [child.name for child in folder.iterdir()] if is_folder(folder) else []


def move(file: epath.Path, to: epath.Path) -> None:
    if in_bucket(file):  # where the new folder does not exist until it holds something, which `replace` insists on
        to.write_bytes(file.read_bytes())
        file.unlink()
    else:
        file.replace(to)


def remove(folder: epath.Path) -> None:
    if exists(folder):
        folder.rmtree()


def refuse_zonal(folder: epath.Path) -> None:
    """Refuses a zonal bucket. It takes no ordinary upload, which is how its lease would be written."""
    if not in_bucket(folder):
        return
    bucket, _, prefix = f"{folder}/".removeprefix("gs://").partition("/")
    layout = {}
    # Its layout needs only the right to list this folder. A bucket that will not tell it may work all the same.
    with explained(folder), contextlib.suppress(OSError):
        layout = fsspec.filesystem("gcs").call("GET", "b/{}/storageLayout", bucket, prefix=prefix, json_out=True)
    if layout.get("locationType") == "zone":
        raise UserError(
            f"gs://{bucket} is a zonal (Rapid) bucket, in which ripo_jax cannot lock a folder.\n"
            "Use a regional one: gcloud storage buckets create gs://NAME --location=REGION."
        )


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
        hint = (
            "\nCheck that the bucket exists and that this machine's account may read and write its objects. "
            "After an outage, run the same command again."
        )
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300] or type(error).__name__
        raise UserError(f"Cannot use {place}: {cause}.{hint if in_bucket(place) else ''}") from error
