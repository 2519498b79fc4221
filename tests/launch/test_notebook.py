"""The notebook's cells, on a CPU with the tiny model and a stand-in for pip."""

import json
import logging
import subprocess
import sys
import types
from pathlib import Path

import jax
import needs
import pytest
import tiny

NOTEBOOK = json.loads((needs.ROOT / "examples/free_tpu.ipynb").read_text())
CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


def test_the_last_cell_flushes_drive():
    flushed = []
    drive = types.SimpleNamespace(flush_and_unmount=lambda: flushed.append(True))
    exec(CELLS[-1], {"folder": Path("/content/drive/MyDrive/ripo"), "drive": drive})
    assert flushed


@pytest.mark.slow
def test_running_all_cells_again_resumes_with_the_same_packages(model_dir, tmp_path, monkeypatch, caplog, capsys):
    calls = []
    check_output = subprocess.check_output

    def pip(command, **options):
        if list(command[:3]) != [sys.executable, "-m", "pip"]:
            return check_output(command, **options)
        calls.append(command[3:])
        if command[3] == "wheel":
            Path(command[5].removeprefix("--wheel-dir="), "ripo.whl").touch()
        return "jax==1.0\n"

    def run(cells):
        first, *others = cells
        names = {}
        exec(first, names)
        names["SETTINGS"] |= {"steps": 1, "model.path": str(model_dir), "task.eval": "", "task.workers": 1}
        names["SETTINGS"] |= {"rollout.prompts": 1, "train.minibatch_prompts": 1, "log.report": False}
        for cell in others:
            exec(cell, names)
        assert names["config"].checkpoint.keep == 3
        return names["folder"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    one_device = jax.devices()[:1]  # less to compile
    monkeypatch.setattr(jax, "devices", lambda *_: one_device)
    monkeypatch.setattr(subprocess, "check_output", pip)
    caplog.set_level(logging.INFO, "ripo_jax")  # which also undoes the notebook's setting

    folder = run(CELLS[:-2])  # the machine goes after training
    first_step = tiny.rows(folder / "run/metrics.jsonl")
    calls.clear()
    run(CELLS)

    assert calls == [["install", f"{folder}/ripo.whl[tpu]", f"--constraint={folder}/versions.txt"]]
    assert (folder / "versions.txt").read_text() == "jax==1.0\n"
    assert tiny.rows(folder / "run/metrics.jsonl") == first_step  # with its seconds, so it was not repeated
    assert "step 1: reward" in capsys.readouterr().out
