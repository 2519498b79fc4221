import gc
import importlib.metadata
import os
import pathlib

# Before JAX or the Hub's client is imported. Tests reach no network, and processes that they start inherit this.
os.environ.update(JAX_NUM_CPU_DEVICES="4", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of those processes would compile the package anew

import hypothesis
import jax
import pytest
import tiny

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
def compilation_cache(tmp_path_factory):
    """Many tests compile the same tiny programs, so all workers share them. One read half written is made anew."""
    own = tmp_path_factory.getbasetemp()
    of_all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = os.environ.get("TEST_COMPILATION_CACHE") or str(of_all_workers / "xla")
    os.environ.update(JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program holds memory mappings. Linux allows a process 65,530, and XLA crashes beyond that."""
    if (maps := pathlib.Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(model_dir, tmp_path):
    return lambda *args, **changes: tiny.run_config(model_dir, tmp_path, *args, **changes)
