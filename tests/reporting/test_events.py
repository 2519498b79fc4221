"""The event file, against TensorBoard's own definitions and checksum."""

import struct

import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from ripo_jax.reporting import events

VALUES = {"train/reward": 0.1, "eval/ü" * 40: 3, "huge": 1e300}


@pytest.mark.parametrize("step", [0, 127, 128, 70_000])
def test_each_record_is_tensorboard_s(step, monkeypatch):
    monkeypatch.setattr(events.time, "time", lambda: 12.5)
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in VALUES.items()])
    for record, fields in [
        (events.header(), {"file_version": "brain.Event:2"}),
        (events.start(step), {"step": step, "session_log": SessionLog(status=SessionLog.START)}),
        (events.scalars(step, VALUES), {"step": step, "summary": summary}),
    ]:
        event = record[12:-4]
        assert Event.FromString(event) == Event(wall_time=12.5, **fields)
        assert struct.unpack("<QI", record[:12]) == (len(event), masked_crc32c(record[:8]))
        assert struct.unpack("<I", record[-4:]) == (masked_crc32c(event),)
