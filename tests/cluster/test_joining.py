"""Finding the other hosts, also by JAX's own detection, against a stand-in for the metadata server."""

import contextlib
import http.server
import os
import threading

import jax
import processes
import pytest

from ripo_jax.cluster import hardware, joining
from ripo_jax.core.errors import UserError

SLURM = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "3"}


@pytest.mark.parametrize(
    ("env", "libtpu", "expected"),
    [
        ({}, False, []),
        ({"SLURM_NTASKS": "4"}, False, []),  # in a batch script, outside srun
        (SLURM, False, [{"local_device_ids": [0, 1, 2], "cluster_detection_method": "slurm"}]),
        ({"JAX_PLATFORMS": "cpu"}, True, []),
        ({"JAX_PLATFORMS": ""}, True, [{}]),
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_WORKER_HOSTNAMES": "not, a, list"}, True, []),  # Kaggle
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_SKIP_MDS_QUERY": "1"}, True, []),  # Colab
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, [{}]),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, [{}]),
    ],
)
def test_hosts_are_looked_for_only_where_there_may_be_some(env, libtpu, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **how: calls.append(how))
    monkeypatch.setattr(joining.importlib.util, "find_spec", lambda name: libtpu)
    monkeypatch.setattr(os, "environ", env)
    joining.join()
    assert calls == expected


def test_a_slice_whose_hosts_only_the_runtime_knows_is_refused(monkeypatch):
    def no_cluster():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", no_cluster)
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    monkeypatch.setattr(joining.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(UserError, match="several hosts, but JAX cannot find them"):
        joining.join()


# JAX takes this machine for a TPU VM if it is imported under JAX_FORCE_TPU_INIT. It still computes on the CPU.
JOIN = """
import os, unittest.mock, jax
from ripo_jax import cli
from ripo_jax.cluster import hosts, joining
del os.environ["JAX_PLATFORMS"], os.environ["TPU_SKIP_MDS_QUERY"]
joining.importlib = unittest.mock.Mock()  # so it finds libtpu
with cli.reporting():
    joining.join()
    print("Joined as", jax.process_index(), "of", hosts.gather(jax.process_index))
"""


@contextlib.contextmanager
def host(folder, port, metadata, env):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            value = metadata.get(self.path.rpartition("/")[2])
            self.send_response(404 if value is None else 200)
            self.end_headers()
            self.wfile.write((value or "").encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        ours = {
            "GCE_METADATA_IP": f"127.0.0.1:{server.server_port}",
            "JAX_COORDINATOR_PORT": str(port),
            "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        }
        with processes.Process(folder, [], 1, JOIN, ours | env) as process:
            yield process
        server.shutdown()


TPU = {"JAX_FORCE_TPU_INIT": "1"}


@pytest.mark.slow
def test_the_hosts_of_a_tpu_vm_find_each_other(tmp_path):
    port = processes.free_port()
    shared = {"worker-network-endpoints": "a:1:127.0.0.1,b:2:127.0.0.1", "tpu-env": "TYPE: 'V6E'"}
    with (
        host(tmp_path, port, shared | {"agent-worker-number": "0"}, TPU) as first,
        host(tmp_path, port, shared | {"agent-worker-number": "1"}, TPU) as second,
    ):
        assert "Joined as 0 of [0, 1]" in first.ends_with(0)
        assert "Joined as 1 of [0, 1]" in second.ends_with(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metadata", "env", "status", "said"),
    [
        ({}, {}, 0, "Joined as 0 of [0]"),  # libtpu is installed, but there is no TPU
        ({}, {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}, 1, "names 2 TPU hosts, but JAX finds no TPU"),
        (
            {"agent-worker-number": "0", "worker-network-endpoints": "a:b,c:d", "tpu-env": ""},
            TPU,
            1,
            "Could not join the other hosts of this TPU slice: unsupported worker-network-endpoints",
        ),
    ],
)
def test_a_host_trains_alone_only_if_there_is_no_pod(metadata, env, status, said, tmp_path):
    with host(tmp_path, processes.free_port(), metadata, env) as process:
        assert said in process.ends_with(status) and "Traceback" not in process.output


@pytest.mark.parametrize(
    ("chosen", "share"),
    [({}, 0.92), ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.5), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".6"}, 0.6)],
)
def test_jax_accepts_the_share_of_gpu_memory_and_the_user_s_own_comes_first(chosen, share, monkeypatch):
    from jaxlib import xla_client

    monkeypatch.setattr(os, "environ", dict(chosen))
    hardware.claim_gpu_memory()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == share
