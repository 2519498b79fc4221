"""Rows from tensorflow-datasets, without TensorFlow."""

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

import filelock
import numpy as np

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Row, Rows


def rows(source: str) -> Rows:
    """The rows of tfds:NAME[:split]. The first use prepares the data set under TFDS_DATA_DIR."""
    name, _, split = source.removeprefix("tfds:").partition(":")
    if not importlib.util.find_spec("array_record"):  # its Parquet files are no way round: 4.9.10 drops records
        raise UserError(
            f"{source} needs the package array_record, which tensorflow-datasets installs on Linux only.\n"
            "Read the data set from the Hub or from a file instead. GSM8K is known as gsm8k and gsm8k_test."
        )
    try:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress
            records = _records(name, split or "train")
            return iter([Row(f"{source}, record {i + 1}", _plain(records[i])) for i in range(len(records))])
    except UserError:
        raise
    except Exception as error:  # a builder may raise anything
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise UserError(
            f"Could not load {source} ({type(error).__name__}: {cause}).\n"
            "Check the name and the connection, or point TFDS_DATA_DIR at a copy prepared as array_record."
        ) from error


def _records(name: str, split: str) -> Any:
    import tensorflow_datasets as tfds  # slow to import

    # Older builders register only when their module is imported, which TFDS leaves undone without TensorFlow.
    for family in ("text", "question_answering"):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"tensorflow_datasets.{family}.{name.partition('/')[0]}")
    # With its own bucket left out, TFDS looks for no cloud credentials and so asks no metadata server.
    builder = tfds.builder(name, file_format="array_record", try_gcs=False)
    if not builder.is_prepared():
        with filelock.FileLock(f"{builder.data_dir_root}/{builder.name}.lock"):  # a run's processes may share a disk
            builder = tfds.builder(name, file_format="array_record", try_gcs=False)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if split.partition("[")[0] not in builder.info.splits:
        raise UserError(f"tfds:{name} has no split {split!r}. It has: {', '.join(builder.info.splits)}.")
    return builder.as_data_source(split=split)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
