"""A run folder in format 1, as the release `bfbf011` wrote it with `main.py --config=config.py --workdir=run`."""

import json
import shutil

import needs
import numpy as np
import pytest
import tiny

from ripo_jax import cli


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(needs.ROOT / "tests/data/format_1", tmp_path / "example"))
    run = tmp_path / "example/run"
    (run / "config.json").write_text((run / "config.json").read_text().replace("/tmp/example", str(run.parent)))
    return run


def test_it_exports_and_reports(run):
    cli.main(["export", "--workdir=run", "--out=out"])
    for name, weight in tiny.load(run.parent / "out").weights.items():
        np.testing.assert_array_equal(weight, tiny.stored(run, 2)[name])
    cli.main(["report", "run"])
    page = (run.parent / "report.html").read_text()
    assert all(f'id="plot-{name}' in page for name in ("reward", "pass_at_k", "groups", "clipped_high", "time"))
    assert "give ungraded answers 0" in page


def test_its_evaluations_are_scored_anew_from_their_samples(run):
    """Its reward is ±1, and the release gave answers that were cut off 0."""
    before = tiny.rows(run / "eval.jsonl")
    responses = [[sample["response"] for sample in tiny.rows(run / row["file"])] for row in before]
    cli.main(["eval", "--workdir=run"])
    after = tiny.rows(run / "eval.jsonl")
    assert [row["avg"] for row in after] == pytest.approx([2 * row["pass_at"]["1"] - 1 for row in before])
    assert [[sample["response"] for sample in tiny.rows(run / row["file"])] for row in after] == responses
    assert [row for file in sorted(run.glob("superseded/*/eval.jsonl")) for row in tiny.rows(file)] == before
    cli.main(["eval", "--workdir=run", "--config.eval.samples=2"])
    assert [(row["step"], row["samples"]) for row in tiny.rows(run / "eval.jsonl")] == [(0, 4), (2, 4), (2, 2)]


def test_it_resumes_and_from_then_on_knows_its_model(run, capsys):
    before, flags = tiny.rows(run / "metrics.jsonl"), ["--config=config.py", "--workdir=run", "--config.steps=3"]
    shutil.copytree("model", "moved")
    with pytest.raises(SystemExit, match="model.path was 'model', now 'moved'"):
        cli.main([*flags, "--config.model.path=moved"])
    cli.main(flags)
    assert tiny.rows(run / "metrics.jsonl")[:-1] == before and tiny.stored(run, 3, "optimizer")["count"] == 6
    assert "before (step 0)" in capsys.readouterr().out and not json.loads((run / "config.json").read_text())["changes"]
    cli.main([*flags, "--config.model.path=moved"])


def test_an_edit_of_its_reward_is_refused(run):
    (run.parent / "reward.py").write_text("def signed(response, problem):\n    return 0\n")
    with pytest.raises(SystemExit, match="The reward's file has changed"):
        cli.main(["--config=config.py", "--workdir=run"])
