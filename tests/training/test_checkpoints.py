"""Which checkpoints stay, and what happens when one, or a log beside it, is damaged."""

import gc
import itertools
import json
import shutil

import jax
import numpy as np
import processes
import pytest
import tiny

from ripo_jax.cluster import sharding
from ripo_jax.core.errors import UserError
from ripo_jax.training import checksums, evaluate, export, loop

ONE = jax.devices()[:1]


def saved(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def trained(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    loop.train(
        tiny.run_config(model_dir, folder, steps=3, checkpoint__every=1, checkpoint__keep=3), folder / "run", ONE
    )
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    """Three steps, each with its checkpoint."""
    return shutil.copytree(trained, tmp_path / "run")


def largest_file(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def zero(file, share, size=4096):
    with file.open("r+b") as stream:
        stream.seek(int(share * (file.stat().st_size - 4096)))
        stream.write(bytes(size))


@pytest.mark.slow
def test_the_best_step_outlives_keep_until_there_is_a_better(settings, tmp_path):
    """The reward is that of the step, whatever the answer."""
    run = tmp_path / "run"
    count = f"pathlib.Path('{run}/metrics.jsonl').read_text().count('\\n')"
    (tmp_path / "own.py").write_text(f"import pathlib\nreward = lambda *_: [9, 1, 3, 2, 2, 4][{count}]")
    keys = {"task__reward": f"{tmp_path}/own.py:reward", "task__eval": str(tmp_path / "problems.jsonl")}
    for steps, expected in ((4, [2, 4]), (5, [5])):
        loop.train(settings(steps=steps, eval__every=1, eval__samples=1, checkpoint__keep=1, **keys), run, ONE)
        assert saved(run) == expected


def test_a_lower_keep_holds_for_new_checkpoints_alone(run, settings):
    for steps in (5, 6):
        loop.train(settings(steps=steps, checkpoint__every=1, checkpoint__keep=1), run, ONE)
        assert saved(run) == [1, 2, 3, steps]


def test_no_export_of_damaged_weights_succeeds(run, tmp_path):
    file = largest_file(run / "checkpoints/3/weights")
    whole, messages = file.read_bytes(), []
    for share, size in itertools.product((0.1, 0.4, 0.7), (4096, 2)):  # decompressing notices only some
        file.write_bytes(whole)
        zero(file, share, size)
        with pytest.raises(UserError, match=r"checkpoint of step 3, .*damaged.*\nStep 2 is intact") as caught:
            export.export(run, tmp_path / "out")
        messages.append(str(caught.value))
    assert any("does not match its checksum" in message for message in messages)
    assert export.export(run, tmp_path / "out", step=2) == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # pytest replaces our hook
def test_damage_is_named_by_whatever_reads_it_with_the_last_intact_step(run, settings):
    zero(largest_file(run / "checkpoints/3/weights"), 0.5)
    zero(largest_file(run / "checkpoints/2/optimizer"), 0.5)
    config = settings(steps=4, task__eval=settings().task.train)
    for use in (loop.train, evaluate.evaluate):
        with pytest.raises(UserError, match=r"checkpoint of step 3, .*\nStep 1 is intact"):
            use(config, run, devices=ONE)
    shutil.rmtree(run / "checkpoints/3")
    with pytest.raises(UserError, match=r"checkpoint of step 2, .*\nStep 1 is intact"):
        loop.train(config, run, devices=ONE)
    gc.collect()  # of the tasks that orbax left


def test_the_checksum_is_its_formula_on_any_mesh():
    x, expected = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32), 0
    for place, bits in enumerate(x.view(np.uint32).ravel().tolist()):
        h = (bits + place * 0x9E3779B1) % 2**32
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            h = (h ^ h >> 16) * factor % 2**32
        expected += h ^ h >> 16
    sharded = jax.device_put(x, sharding.named(tiny.mesh(fsdp=2, tensor=2), (None, "mlp", "embed"), x.shape))
    assert sharded.addressable_shards[0].data.shape == (2, 2, 3)
    assert checksums.of_item("weights", {"a": x, "b": {"c": sharded}}) == dict.fromkeys(("a", "b/c"), expected % 2**32)


def truncate_metrics(run):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text(lines[0] + lines[1][:50])


def test_metrics_that_were_cut_off_come_back_from_the_checkpoint(run, settings, tmp_path):
    before = tiny.rows(run / "metrics.jsonl")
    truncate_metrics(run)
    assert loop.train(settings(steps=4), tmp_path / "branch", ONE, f"{run}:3")[:3] == before
    assert loop.train(settings(steps=3), run, ONE) == before == tiny.rows(run / "metrics.jsonl")


def test_metrics_that_are_lost_for_good_stop_a_resume_until_that_is_accepted(run, settings):
    truncate_metrics(run)
    shutil.rmtree(run / "checkpoints/3/metrics")
    with pytest.raises(UserError, match="lacks 2 of the steps up to its checkpoint of step 3, from step 2 on"):
        loop.train(settings(steps=4), run, ONE)
    loop.train(settings(steps=4), run, ONE, accept_changes=True)
    assert [row["step"] for row in loop.train(settings(steps=5), run, ONE)] == [1, 4, 5]
    assert [change["what"] for change in json.loads((run / "config.json").read_text())["changes"]] == ["metrics"]


@pytest.mark.slow
def test_a_save_that_fails_gives_one_message_and_loses_no_checkpoint(run, settings, tmp_path):
    """A limit on the size of files stands for a full disk."""
    limit = (
        "import resource, sys; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, [30_000] * 2)"
    )
    flags = [processes.config_flag(settings(steps=4, checkpoint__keep=3), tmp_path), f"--workdir={run}"]
    with processes.launched(
        tmp_path, *flags, code=limit, envs=[{"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9"}]
    ) as (process,):
        output = process.ends_with(1)
    assert f"Could not write {run}/checkpoints/4: File too large." in output
    assert "Traceback" not in output and "Event loop" not in output
    assert len(loop.train(settings(steps=4, checkpoint__keep=3), run, ONE)) == 4 and saved(run) == [2, 3, 4]
