"""The three kinds of record that a run writes to TensorBoard's event file.

They are encoded here because the libraries that write them import PyTorch or TensorFlow wherever that is installed,
which costs every launch seconds and memory. Their writers also queue events, which a kill would lose.
The numbers are those of the fields in TensorBoard's `event.proto` and `summary.proto`.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c
import numpy as np

_VARINT = 0  # protobuf's wire types
_DOUBLE = 1
_BYTES = 2
_FLOAT = 5


def header() -> bytes:
    return _event(0, _nested(3, b"brain.Event:2"))


def start(step: int) -> bytes:
    """It has TensorBoard forget what an earlier launch logged from `step` on."""
    status_start = _key(1, _VARINT) + _varint(1)
    return _event(step, _nested(7, status_start))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    summary = b""
    for tag, value in values.items():
        with np.errstate(over="ignore"):  # beyond float32 it is infinite
            number = np.array(value, "<f4").tobytes()
        summary += _nested(1, _nested(1, tag.encode()) + _key(2, _FLOAT) + number)
    return _event(step, _nested(5, summary))


def _event(step: int, content: bytes) -> bytes:
    """One TFRecord: the event's length and the event, each followed by its checksum."""
    event = _key(1, _DOUBLE) + struct.pack("<d", time.time()) + _key(2, _VARINT) + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _nested(field: int, data: bytes) -> bytes:
    return _key(field, _BYTES) + _varint(len(data)) + data


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first. The eighth says that more follow."""
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)
