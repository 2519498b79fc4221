"""Where the commands keep compiled programs, and that hosts resume with them."""

import importlib.metadata

import jax
import processes
import pytest
import tiny

from ripo_jax.cli import compilation_cache


@pytest.fixture
def chosen(monkeypatch):
    """JAX's settings as `use` would leave them. The real ones stay as they are."""

    def choose(workdir, hosts, given=None, platform="gpu", jaxlib="0.12.2"):
        values = {"jax_compilation_cache_dir": given, "jax_enable_compilation_cache": True}
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", "/home")
            patch.setattr(type(jax.config), "values", values)
            patch.setattr(jax.config, "update", values.__setitem__)
            patch.setattr(jax, "process_count", lambda: hosts)
            patch.setattr(jax, "default_backend", lambda: platform)
            patch.setattr(importlib.metadata, "version", {"jaxlib": jaxlib}.get)
            compilation_cache.use(workdir)
        return values

    return choose


@pytest.mark.parametrize(
    ("workdir", "hosts", "given", "expected"),
    [
        (None, 1, None, "/home/ripo_jax/xla"),
        ("/shared/run", 1, None, "/home/ripo_jax/xla"),
        ("gs://bucket/run/", 1, None, "gs://bucket/run/xla"),
        ("gs://bucket/run", 2, None, "gs://bucket/run/xla"),
        ("/shared/run", 2, None, "/shared/run/xla"),
        (None, 2, None, None),
        ("/shared/run", 2, "/mine", "/mine"),
    ],
)
def test_several_hosts_never_get_a_cache_that_only_one_of_them_sees(workdir, hosts, given, expected, chosen):
    assert chosen(workdir, hosts, given)["jax_compilation_cache_dir"] == expected


@pytest.mark.parametrize(
    ("hosts", "platform", "jaxlib", "enabled"),
    [(2, "cpu", "0.12.1", False), (1, "cpu", "0.12.1", True), (2, "tpu", "0.12.1", True), (2, "cpu", "0.12.2", True)],
)
def test_the_cache_is_off_only_where_hosts_would_hang(hosts, platform, jaxlib, enabled, chosen):
    assert chosen("/shared/run", hosts, "/mine", platform, jaxlib)["jax_enable_compilation_cache"] == enabled


@pytest.mark.slow
def test_two_hosts_with_separate_homes_resume_with_the_cache_as_the_command_sets_it(settings, tmp_path, monkeypatch):
    """As in every test, JAX keeps even the programs that are quick to compile."""
    for name in ("JAX_COMPILATION_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("JAX_LOG_COMPILES", "true")
    homes = [{"HOME": str(tmp_path / f"home{host}")} for host in range(2)]
    flag, run = processes.config_flag(settings(), tmp_path), tmp_path / "run"

    loaded = []
    for steps in (1, 2):
        with processes.launched(
            tmp_path, flag, f"--workdir={run}", f"--config.steps={steps}", hosts=2, envs=homes
        ) as running:
            first, _ = (process.ends_with(0) for process in running)
        loaded.append("cache hit for 'jit_decode'" in first)

    assert "Resuming after step 1" in first and [row["step"] for row in tiny.rows(run / "metrics.jsonl")] == [1, 2]
    assert loaded == [False, importlib.metadata.version("jaxlib") != "0.12.1"]
    assert not list(tmp_path.glob("home*/**/xla"))
