"""What `test_bucket.py` runs where there is no network but loopback. Its arguments are a model and a scratch folder."""

import json
import os
import pathlib
import signal
import sys
import threading
import time

import bucket
import chex
import jax
import processes
import pytest
import safetensors.numpy
import tiny

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.storage import locks
from ripo_jax.tasks import sources
from ripo_jax.training import export, loop

# Without this client orbax asks the JSON API what kind of bucket it has, and not Google's gRPC endpoint.
PREPARE = """
from orbax.checkpoint._src.path import gcs_utils
gcs_utils._get_storage_control_client = lambda: None
from ripo_jax.storage import locks
import fsspec
assert type(fsspec.filesystem("gcs")).__name__ == "ExtendedGcsFileSystem"  # the class that users get
locks.LEASE_SECONDS = 2.0
"""


def leases(server):
    folder = storage.path("gs://bucket/leased")
    holder = locks.acquire(folder)
    with pytest.raises(UserError, match="Another run is using gs://bucket/leased"):
        locks.acquire(folder)
    with holder._mutex:  # frozen, as a suspended machine is
        taker = locks.acquire(folder)
    with pytest.raises(UserError, match="Another run is using"):
        holder.confirm()
    holder.release()
    time.sleep(locks.LEASE_SECONDS / 2)
    taker.confirm()
    taker.release()
    assert server.objects["leased/.lease"][1] == b""
    threading.Timer(locks.LEASE_SECONDS / 8, locks.acquire(folder).release).start()
    locks.acquire(folder).release()

    assert storage.names(folder) == [".lease"]
    server.put("leased/written_by_another", b"")
    assert len(storage.names(folder)) == 2


def training(server, model, folder):
    run, one = "gs://bucket/runs/a", jax.devices()[:1]
    evaluated = {"task__eval": str(folder / "problems.jsonl"), "eval__samples": 1, "eval__every": 2}
    config = tiny.run_config(model, folder, steps=4, checkpoint__every=1, checkpoint__keep=1, **evaluated)
    for split in ("train", "test"):
        storage.replace(storage.path(f"gs://bucket/set/data/{split}.csv"), f"prompt,answer\n{split},1")
    names = ("gs://bucket/set", "gs://bucket/set:test", "gs://bucket/set/*/te*", "gs://bucket/set/data/train.csv")
    assert [sources.load(name).problems[0].prompt for name in names] == ["train", "test", "test", "train"]
    with pytest.raises(UserError, match="Cannot use gs://absent/run"):
        loop.train(config, "gs://absent/run", devices=one)

    del os.environ["JAX_COMPILATION_CACHE_DIR"]
    code = PREPARE + processes.DIE_IN_SAVE.format(step=3)
    with processes.launched(folder, processes.config_flag(config, folder), f"--workdir={run}", code=code) as (process,):
        process.ends_with(-signal.SIGKILL)

    def saved():
        return sorted({name.split("/")[3] for name in server.objects if name.startswith("runs/a/checkpoints/")} - {""})

    assert saved() == ["2", "3", "3.unfinished"], saved()
    assert any(name.startswith("runs/a/xla/jit_decode") for name in server.objects)

    def stored():
        return {name: data for name, data in server.objects.items() if not name.endswith(".lease")}

    before = stored()
    server.fault = lambda _, url: "runs/a/checkpoints" in url and 403
    with pytest.raises(UserError, match="Cannot use gs://bucket/runs/a/checkpoints"):
        loop.train(config, run, devices=one)
    assert stored() == before

    # The first upload of each of these is refused, as one that follows another too fast is.
    names = ["metrics.jsonl", "tfevents", "runs/a/.lease", "manifest.ocdbt", "commit_success.txt"]

    def too_fast(method, url):
        if method != "GET" and (name := next((name for name in names if name in url), None)):
            names.remove(name)
            return 429
        return None

    server.fault = too_fast
    assert tiny.timeless(loop.train(config, run, devices=one)) == tiny.timeless(
        loop.train(config, folder / "local", devices=one)
    )
    assert not names
    assert saved() == ["4"], saved()
    assert [json.loads(line)["step"] for line in server.objects["runs/a/metrics.jsonl"][1].splitlines()] == [1, 2, 3, 4]
    assert server.objects["runs/a/rollouts/4.jsonl"][1] == (folder / "local/rollouts/4.jsonl").read_bytes()
    assert server.objects["runs/a/eval.jsonl"][1] == (folder / "local/eval.jsonl").read_bytes()
    assert any(name.startswith("runs/a/superseded/") and name.endswith("rollouts/3.jsonl") for name in server.objects)

    export.export(run, "gs://bucket/out", dtype="float32")
    export.export(folder / "local", folder / "out", dtype="float32")
    exported = safetensors.numpy.load(server.objects["out/model.safetensors"][1])
    chex.assert_trees_all_equal(exported, safetensors.numpy.load_file(folder / "out/model.safetensors"))
    assert not list(folder.glob("gs*"))


if __name__ == "__main__":
    server = bucket.serve()
    exec(PREPARE)
    leases(server)
    training(server, *map(pathlib.Path, sys.argv[1:]))
    print("The scenario ran to its end.")
