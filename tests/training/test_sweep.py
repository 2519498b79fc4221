import json
import os
import re
import shlex
import signal

import needs
import processes
import pytest
import tiny

from ripo_jax import cli
from ripo_jax.training import loop, saving, sweep

OWN = """
def plain(logp, batch):
    return -((batch.rewards - 0.5)[..., None] * logp).sum() / batch.mask.sum()

def broken(logp, batch):
    return logp.sum() * float("nan")
"""


def listed(capsys, *flags):
    cli.main(["sweep", "--workdir=unused", *flags, "--list"])
    return [line.split("  ") for line in capsys.readouterr().out.splitlines()]


@pytest.fixture
def flags(model_dir, tmp_path):
    """For a sweep of tiny runs."""
    config = tiny.run_config(model_dir, tmp_path, task__eval=str(tmp_path / "problems.jsonl"), eval__samples=1)
    values = {key: value for key, value in config.flat().items() if not key.startswith("objective.")}
    source = "from ripo_jax.config import base\ndef get_config(objective='ripo'):\n    config = base(objective)\n"
    (tmp_path / "recipe.py").write_text(f"{source}    config.update_from_flattened_dict({values})\n    return config\n")
    (tmp_path / "own.py").write_text(OWN)
    return ["sweep", f"--config={tmp_path / 'recipe.py'}"]


def test_axes_multiply_and_seeds_come_last(capsys):
    axes = ["--objectives=grpo, dapo", "--variant=", "--variant=task.instruction='a, b' rollout.top_k=3"]
    rows = listed(capsys, "--config=quickstart", *axes, "--grid=objective.eps_low=0.1,0.3", "--seeds=2")
    variants = ("", " task.instruction=a, b rollout.top_k=3")
    labels = [
        f"{name}{variant} eps_low={eps}" for name in ("grpo", "dapo") for variant in variants for eps in (0.1, 0.3)
    ]
    assert [label for _, label in rows] == labels * 2
    assert len({name for name, _ in rows}) == 16 and [name[-5:] for name, _ in rows] == ["seed0"] * 8 + ["seed1"] * 8


def test_a_run_has_its_recipe_s_settings_and_one_folder_however_it_is_asked_for():
    varied = sweep.combinations(["grpo", "disco"], [], ["train.learning_rate=2e-6,0.000002"])
    grpo, disco = sweep.jobs("disco_r1", {"seed": "7"}, varied, 1)
    assert grpo.config.objective["kl_coef"] == 0.001 and grpo.config.seed == 7
    assert disco.name == sweep.jobs("disco_r1", {"steps": "5"}, [{}], 8)[-1].name


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--objectives=ripo,dicso", "dicso: .*Did you mean disco"),
        ("--objectives=disco,grpo --grid=objective.tau=1,2", "grpo tau=1: .*objective.tau"),
        ("--grid=train.learning_rate=1e-6,fast", "train.learning_rate must be a number"),
        ("--grid=train.learning_rate", "--grid takes KEY=VALUE"),
        ("--variant=seed=1,steps=2", "seed must be a whole number"),
        ('--variant="a=\'b"', "No closing quotation"),
        ("--grid=steps=1,2", "steps=1 and ripo steps=2 would share a folder"),
        ("--objectives=ripo --variant=objective.name=grpo", "objective.name is set twice"),
        ("--grid=seed=1,2 --config.seed=3", "--config.seed is for every run"),
        ("--seeds=0", "at least one seed"),
        ("--seeds=1000000000", "at most 10,000"),
        (" ".join(f"--grid=key{i}=1,2,3" for i in range(30)), "at most 10,000"),
        ("--pass-at=0 --list", "--pass-at must be at least 1"),
        ("--pass-at=4 --config.task.eval=", "needs task.eval"),
    ],
)
def test_a_mistake_shows_before_any_run(mistake, message, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "train", pytest.fail)
    with pytest.raises(SystemExit, match=message):
        cli.main(["sweep", "--config=quickstart", f"--workdir={tmp_path}", *shlex.split(mistake)])


def test_every_line_for_the_papers_resolves(capsys):
    text = "".join((needs.ROOT / f"docs/{page}.md").read_text() for page in ("sweeps", "recipes")).replace("\\\n", "")
    lines = re.findall(r"^python main.py sweep (.*)", text, re.MULTILINE)
    counts = [len(listed(capsys, *shlex.split(line))) for line in lines]
    assert counts == [9, 24, 8, 8, 7, 16, 2, 2, 6, 12, 1, 2, 4, 4, 4]


@pytest.mark.slow
def test_a_sweep_outlives_a_stop_and_a_failed_run(flags, tmp_path, monkeypatch, capsys):
    folder, own, wait = tmp_path / "sweep", tmp_path / "own.py", saving.Saver.wait
    command = [*flags, f"--workdir={folder}", f"--objectives={own}:plain,{own}:broken", "--seeds=2", "--pass-at=4"]

    def signalled_at_the_very_end(self):
        wait(self)
        if self.latest == 2 and '"step": 2' in next(folder.glob("*/eval.jsonl")).read_text():
            patch.undo()
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(saving.Saver, "wait", signalled_at_the_very_end)
        cli.main(command)
    (first,) = folder.iterdir()
    before = (first / "metrics.jsonl").read_text()

    with pytest.raises(SystemExit, match="2 of 4 runs failed. The first is broken-.*not finite"):
        cli.main(command)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [*["done", "FAILED"] * 2, "Report:"]
    assert (first / "metrics.jsonl").read_text() == before
    assert [(row["step"], row["samples"]) for row in tiny.rows(first / "eval.jsonl")] == [(0, 1), (2, 1), (2, 4)]

    cli.main(["report", str(folder), f"--out={tmp_path / 'all.html'}"])
    names = [run.name for run in folder.iterdir() if run.is_dir()]
    for page in (folder / "report.html", tmp_path / "all.html"):
        assert len(names) == 4 and all(name in page.read_text() for name in names)

    second = next(folder.glob("plain-*-seed1"))
    cli.main([flags[1] + f":{own}:plain", "--config.seed=1", f"--workdir={tmp_path / 'alone'}"])
    alone, swept = (tiny.timeless(tiny.rows(run / "metrics.jsonl")) for run in (tmp_path / "alone", second))
    assert alone == swept != tiny.timeless(tiny.rows(first / "metrics.jsonl"))


@pytest.mark.slow
def test_two_hosts_go_on_together_after_a_failed_run(flags, tmp_path):
    command = [*flags, "--workdir=sweep", "--objectives=own.py:broken,ripo", "--config.eval.every=0"]
    with processes.launched(tmp_path, *command, hosts=2) as (first, second):
        assert re.search("FAILED  broken.*done    ripo.*Report: ", first.ends_with(1), re.DOTALL)
        assert "1 of 2 runs failed" in second.ends_with(1) and "Report" not in second.output
    run = next((tmp_path / "sweep").glob("ripo-*"))
    assert json.loads((run / "config.json").read_text())["sizes"]["mesh"] == [1, 2, 1]
    assert len(tiny.rows(run / "metrics.jsonl")) == 2
