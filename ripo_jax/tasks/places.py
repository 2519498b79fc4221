"""The data files that a source's name stands for: a file, a folder, a glob or a data set on the Hub."""

import collections
import difflib
import fnmatch
import glob
import logging
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import fsspec.core

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.storage import hub
from ripo_jax.tasks import files
from ripo_jax.tasks.catalogue import KNOWN

_log = logging.getLogger(__name__)
_OTHER_SPLITS = ("test", "validation", "valid", "val", "dev", "eval", "heldout", "holdout", "held_out", "held-out")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\b")
_NOT_DATA = re.compile(r"(?:^|/)(?:\.|dataset_(?:info|infos|dict)\.json$|state\.json$|cache-\w+\.arrow$)")


def find(name: str, data_sets: hub.DataSets) -> list[str]:
    if known := KNOWN.get(name):
        paths = [known.file] if known.file else _on_hub(data_sets, known.repo, "train", "test")
        return [str(data_sets.file(known.repo, path)) for path in paths]
    if name.startswith("hf:"):
        repo, _, split = name.removeprefix("hf:").partition(":")
        return [str(data_sets.file(repo, path)) for path in _on_hub(data_sets, repo, split or "train")]
    place, split = _place_and_split(name)
    with storage.explained(path := storage.path(place)):
        if place and storage.is_folder(path):
            return _in_folder(place, split)
        if place and storage.exists(path) and not split:
            return [place]
        if glob.has_magic(place):
            return _matching(place, split)
    if "://" in name:
        raise UserError(f"There is no file {name}.")
    close = difflib.get_close_matches(name.lower(), KNOWN, n=1, cutoff=0.75)
    raise UserError(
        f"The source {name!r} is not a file, a folder or a glob, nor hf:ID[:split], nor tfds:NAME[:split], nor a known "
        f"name.{f' Did you mean {close[0]}?' if close else ''}\nKnown: {', '.join(KNOWN)}."
    )


def _place_and_split(name: str) -> tuple[str, str]:
    place, _, split = name.rpartition(":")
    has_split = place and not split.startswith("//") and not storage.exists(storage.path(name))
    return (place, split) if has_split else (name, "")


def _on_hub(data_sets: hub.DataSets, repo: str, *splits: str) -> list[str]:
    listing = [path for path in _data_files(data_sets.listing(repo)) if not path.name.startswith("dataset_")]
    return _one_set(f"hf:{repo}", _of_split(listing, splits), listing, splits[0])


def _in_folder(folder: str, split: str) -> list[str]:
    system, root = fsspec.core.url_to_fs(str(storage.path(folder)))
    _require_readable(folder, "**")
    listing = _data_files(path.removeprefix(root).lstrip("/") for path in system.find(root))
    chosen = _of_split(listing, [split]) if split else _by_default(listing)
    paths = _one_set(folder, chosen, listing, split or "train")
    stems = {path.partition(".")[0] for path in paths}
    if others := [path for path in chosen if str(path).partition(".")[0] not in stems and path.suffix != ".json"]:
        raise UserError(f"{folder} has both {paths[0]} and {others[0]}. Give a glob for those that should be read.")
    shards = collections.Counter(found.groups() for path in paths if (found := _SHARD.match(path)))
    for (name, total), count in shards.items():
        if count < int(total):
            raise UserError(f"{folder} has {count} of the {int(total)} files of {name}. To use those, give a glob.")
    return _announced(folder.rstrip("/"), paths, len(listing))


def _matching(pattern: str, split: str) -> list[str]:
    """The files that match a glob, whatever their folders and formats, unless they are of several splits."""
    plain = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    folder = str(storage.path(plain or ("/" if pattern.startswith("/") else ".")))
    system, root = fsspec.core.url_to_fs(folder)
    within = pattern.removeprefix(plain).lstrip("/")
    _require_readable(folder, within)
    found = system.glob(f"{glob.escape(root)}/{within}")
    listing = _data_files(path.removeprefix(root).lstrip("/") for path in found)
    chosen = _of_split(listing, [split]) if split else _by_default(listing)
    if not chosen:
        raise _no_single_set(pattern, chosen, listing, split or "train")
    return _announced(plain or folder, list(map(str, chosen)), len(listing))


def _require_readable(folder: str, pattern: str) -> None:
    """Fails if a local folder that the pattern reaches cannot be listed.

    On a disk, fsspec passes over such a folder, and so would drop its problems. gcsfs raises.
    """
    if storage.in_bucket(path := storage.path(folder)):
        return
    first, _, rest = pattern.partition("/")
    below = "**" if first == "**" else rest
    for name in fnmatch.filter(storage.names(path), first):
        if below and not name.startswith((".", "lost+found")) and not Path(path / name).is_symlink():
            _require_readable(str(path / name), below)


def _announced(folder: str, paths: list[str], available: int) -> list[str]:
    if len(paths) < available:
        _log.info("Reading %d of the %d data files in %s: %s.", len(paths), available, folder, ", ".join(paths[:4]))
    return [f"{folder}/{path}" for path in paths]


def _data_files(paths: Iterable[str]) -> list[PurePosixPath]:
    wanted = (path for path in sorted(paths) if files.kind(path) in files.SUFFIXES and not _NOT_DATA.search(path))
    return list(map(PurePosixPath, wanted))


def _naming(listing: list[PurePosixPath], *splits: str, ending: str = r"(ing|set|data)?\d*") -> list[PurePosixPath]:
    word = re.compile(rf"(?i)(^|[/_. -])({'|'.join(map(re.escape, splits))}){ending}([/_. -]|$)")
    return [path for path in listing if word.search(str(path))]


def _of_split(listing: list[PurePosixPath], splits: Iterable[str]) -> list[PurePosixPath]:
    """The files whose paths name the first of `splits` that any does. Files that name none at all are `train`."""
    for split in splits:
        if chosen := _naming(listing, split, ending="") or _naming(listing, split):
            return chosen
    return listing if "train" in splits and not _naming(listing, *_OTHER_SPLITS) else []


def _by_default(listing: list[PurePosixPath]) -> list[PurePosixPath]:
    """`train`, or the only split that there is."""
    is_single = any(_naming(listing, split) == listing for split in _OTHER_SPLITS)
    return _of_split(listing, ["train"]) or (listing if is_single else [])


def _one_set(place: str, chosen: list[PurePosixPath], listing: list[PurePosixPath], split: str) -> list[str]:
    """The chosen files, which must share a folder. If the same rows come in two formats, the better is taken."""
    if not chosen or len({path.parent for path in chosen}) > 1:
        raise _no_single_set(place, chosen, listing, split)
    suffix = min((files.kind(path.name) for path in chosen), key=files.SUFFIXES.index)
    return [str(path) for path in chosen if files.kind(path.name) == suffix]


def _no_single_set(place: str, chosen: list[PurePosixPath], listing: list[PurePosixPath], split: str) -> UserError:
    return UserError(
        f"{place} has {'several sets of' if chosen else 'no'} files for the split {split!r}. After a colon, "
        f"name a split, FOLDER/SPLIT or a file. It has: {', '.join(map(str, listing[:8])) or 'no data files'}."
    )
