import gc
import importlib.metadata
import os

# Before JAX or the Hub's client is imported. Tests reach no network, and processes that they start inherit this.
os.environ.update(JAX_NUM_CPU_DEVICES="4", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of those processes would compile the package anew

import hypothesis
import jax
import pytest
import tiny

from ripo_jax.cluster import mappings
from ripo_jax.planning import layout
from ripo_jax.sampler import sampler

gc.set_threshold(50_000)  # JAX's caches are millions of objects, which each full collection visits
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=3, help="how many the run of test_unattended.py must survive")
    parser.addoption("--fault-seed", type=int, default=0)


def pytest_configure(config):
    """Only `pytest -m gpu` touches an accelerator."""
    if config.option.markexpr == "gpu":
        os.environ.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    else:
        # Compiling is most of the tests' time. XLA aborts on a flag that it does not know, and the second may not last.
        os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_backend_optimization_level=0")
        if importlib.metadata.version("jaxlib").startswith("0.10."):
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
    """All workers, and later runs, share the compiled programs. One that is read half written is made anew."""
    folder = os.environ.get("TEST_COMPILATION_CACHE") or str(pytestconfig.rootpath / ".pytest_cache/d/xla")
    os.environ.update(JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    mappings.make_room()


@pytest.fixture
def own_programs(monkeypatch):
    """Each Trainer traces its sampler and its passes anew, whatever ran before."""
    monkeypatch.setattr(sampler, "_per_replica", sampler._per_replica.__wrapped__)
    monkeypatch.setattr(layout, "policy_passes", layout.policy_passes.__wrapped__)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(model_dir, tmp_path):
    return lambda *args, **changes: tiny.run_config(model_dir, tmp_path, *args, **changes)
