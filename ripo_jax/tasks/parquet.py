"""Rows from Parquet and Arrow. Repeats are found in Arrow: DAPO-Math's 1.8 million rows are too many as objects."""

import collections
from collections.abc import Callable, Iterable
from typing import IO, Any

import pyarrow
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet

from ripo_jax.core.problem import Row, Rows

Identity = Callable[[list[str]], list[str]]  # of a file's columns, those that tell one row from another

_BATCH = 2048
_STREAMED_BATCH = 64  # a row of tests may have megabytes
_BYTES = pyarrow.large_binary()
_NOTHING = pyarrow.scalar(b"", _BYTES)
# UTF-8 never holds these four, so the parts of a key cannot run together.
_OPEN = pyarrow.scalar(b"\xfc", _BYTES)
_CLOSE = pyarrow.scalar(b"\xfd", _BYTES)
_END = pyarrow.scalar(b"\xfe", _BYTES)
_NULL = pyarrow.scalar(b"\xff", _BYTES)


def rows(stream: IO[bytes], name: str, identity: Identity | None) -> Rows:
    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
    if identity and (columns := identity(file.schema_arrow.names)):
        return _merged(file, name, columns)
    return _streamed(file.iter_batches(_STREAMED_BATCH), name)


def arrow(stream: IO[bytes], name: str) -> Rows:
    """Arrow's stream format, which `save_to_disk` writes."""
    return _streamed(pyarrow.ipc.open_stream(stream), name)


def _streamed(batches: Iterable[pyarrow.RecordBatch], name: str) -> Rows:
    values = (value for batch in batches for value in batch.to_pylist())
    return (Row(f"{name}, row {number}", value, origin="arrow") for number, value in enumerate(values, 1))


def _merged(file: pyarrow.parquet.ParquetFile, name: str, columns: list[str]) -> Rows:
    """The first of each set of rows that agree in `columns`, with their count."""
    first: dict[Any, Row] = {}
    counts: collections.Counter[Any] = collections.Counter()
    start = 0
    for batch in file.iter_batches(_BATCH):
        keys = _keys(batch.select(columns).to_struct_array()).to_pylist()
        new: dict[Any, int] = {}
        for i, key in enumerate(keys):
            if key not in first:
                new.setdefault(key, i)
        values = batch.take(list(new.values())).to_pylist() if new else []
        for (key, i), value in zip(new.items(), values, strict=True):
            first[key] = Row(f"{name}, row {start + i + 1}", value, origin="arrow")
        counts.update(keys)
        start += len(batch)
    return (row._replace(copies=counts[key]) for key, row in first.items())


def _keys(array: pyarrow.Array) -> pyarrow.Array:
    """Bytes for each value, however nested, that are equal only where the values are."""
    kind = array.type
    types = pyarrow.types
    compute = pyarrow.compute
    if types.is_struct(kind):
        parts = [_keys(field) for field in array.flatten()]
    elif types.is_list(kind) or types.is_large_list(kind):
        items = pyarrow.LargeListArray.from_arrays(array.offsets, _keys(array.values))
        parts = [_OPEN, compute.binary_join(items, _NOTHING), _CLOSE]
    elif types.is_string(kind) or types.is_large_string(kind) or types.is_integer(kind) or types.is_floating(kind):
        parts = [array.cast(pyarrow.large_string()).cast(_BYTES), _END]
    else:
        parts = [pyarrow.array([ascii(value) for value in array.to_pylist()], _BYTES), _END]
    keys = compute.binary_join_element_wise(*parts, _NOTHING)
    return compute.if_else(array.is_valid(), keys, _NULL) if array.null_count else keys
