"""What `test_bucket.py` runs against a bucket that fails, where there is no network but loopback."""

import asyncio
import os
import pathlib
import re
import socket
import sys
import types

import bucket
import fsspec
import gcsfs.extended_gcsfs
import gcsfs.retry
import pytest

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.storage import locks, records
from ripo_jax.tasks import sources

RUN = storage.path("gs://bucket/run")
METRICS = RUN / "metrics.jsonl"


def append():
    with storage.explained(RUN):
        storage.append(METRICS, b'{"step": 2}\n')


def long_outages(server):
    server.put("run/metrics.jsonl", b'{"step": 1}\n')
    server.put("run/checkpoints/1/commit_success.txt", b"")
    before = dict(server.objects)
    for fault in (403, "reset", 503):
        server.fault = lambda method, _, fault=fault: method == "GET" and fault  # a write would go through
        for work in (
            lambda: storage.names(RUN / "checkpoints"),
            lambda: storage.exists(METRICS),
            lambda: records.read_rows(METRICS),
            lambda: sources.load(str(RUN)),
            append,
        ):
            with pytest.raises(UserError, match=r"(?s)Cannot use gs://bucket/run.*same command again"):
                work()
    assert server.objects == before


def short_outages(server):
    faults = {"GET": [503, "reset", 500], "POST": [429, 503]}
    server.fault = lambda method, _: faults.get(method) and faults[method].pop()
    append()
    assert records.read_rows(METRICS) == [{"step": 1}, {"step": 2}] and not any(faults.values())
    assert storage.names(RUN / "checkpoints") == ["1"] and storage.names(RUN / "absent") == []


def leases(server):
    server.put("run/.lease", bytes(range(200, 216)))  # as the first release leaves it when it is killed
    holder = locks.acquire(RUN)
    signature = server.objects["run/.lease"][1]

    def renewed(value):
        server.fault = lambda *_: server.put("run/.lease", value) and None
        with pytest.raises(locks.Taken) as refusal:
            locks.acquire(RUN)
        return str(refusal.value)

    with holder._mutex:
        assert f"run: process {os.getpid()} on {socket.gethostname()}. Stop it" in renewed(signature)
        assert re.match(r"Another run is using \S+run\. Stop it", renewed(bytes(range(200, 216))))
    for fault in (403, 503):  # tensorstore gives up on the first, and tries the second for many minutes
        server.fault = lambda *_: None
        lease = locks.acquire(RUN / str(fault))
        server.fault = lambda *_, fault=fault: fault
        lease.release()


def zonal(server):
    server.fault, server.location_type = lambda *_: None, "zone"
    with pytest.raises(UserError, match=r"(?s)gs://bucket is a zonal.*Use a regional one"):
        locks.acquire(RUN / "zonal")
    assert "run/zonal/.lease" not in server.objects
    server.location_type = "region"
    for status in (403, 404):
        server.fault = lambda _, about, status=status: "storageLayout" in about and status
        locks.acquire(RUN / f"untold{status}").release()


if __name__ == "__main__":
    pathlib.Path("tensorflow.py").write_text("raise AssertionError('gcsfs is the client, even beside TensorFlow')")
    sys.path.append(".")
    gcsfs.retry.asyncio = types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0))  # no pause between its tries
    locks.LEASE_SECONDS = 0.5
    server = bucket.serve()
    assert type(fsspec.filesystem("gcs")) is gcsfs.extended_gcsfs.ExtendedGcsFileSystem
    for part in (long_outages, short_outages, leases, zonal):
        part(server)
    print("The scenario ran to its end.")
