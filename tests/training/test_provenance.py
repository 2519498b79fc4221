"""A run knows its model and its code by what they hold, and not by where they are."""

import importlib.util
import json
import shutil
import sys
import types

import jax
import numpy as np
import processes
import pytest
import safetensors.numpy
import tiny

import ripo_jax
from ripo_jax import cli
from ripo_jax.core import own_code
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.models import identity
from ripo_jax.reporting import report
from ripo_jax.rewards.grading import Grader, Reward
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import evaluate, export, loop

ONE = jax.devices()[:1]


def record(run):
    return json.loads((run / "config.json").read_text())


def change_one_value(model):
    tensors = tiny.random_tensors(tiny.CONFIG)
    tensors["model.layers.1.mlp.up_proj.weight"][37, 5] += 1
    safetensors.numpy.save_file(tensors, model / "model.safetensors")


@pytest.fixture
def evaluated(settings, tmp_path):
    keys = {"task__eval": str(tmp_path / "problems.jsonl"), "eval__samples": 2, "steps": 1}
    return lambda *args, **changes: settings(*args, **keys | changes)


@pytest.mark.slow
def test_another_model_at_the_same_path_is_refused_and_the_same_at_another_is_not(evaluated, tmp_path):
    model, run = tiny.write_model(tmp_path / "model"), tmp_path / "run"
    config = evaluated(model__path=str(model), model__lora_rank=2)
    loop.train(config, run, devices=ONE)
    moved = shutil.copytree(model, tmp_path / "moved")
    change_one_value(model)
    longer = evaluated(model__path=str(model), model__lora_rank=2, steps=2)
    for use in (
        lambda: loop.train(config, run, devices=ONE),
        lambda: loop.train(longer, run, devices=ONE, accept_changes=True),
        lambda: loop.train(longer, tmp_path / "branch", devices=ONE, branch=f"{run}:1"),
        lambda: evaluate.evaluate(config, run, devices=ONE),
        lambda: export.export(run, tmp_path / "out"),
        lambda: ripo_jax.load_policy(run),
    ):
        with pytest.raises(UserError, match="is not the model that this run began from: it differs in weights"):
            use()

    shutil.rmtree(model)
    with pytest.raises(UserError, match="no longer in"):
        export.export(run, tmp_path / "out")
    there = evaluated(model__path=str(moved), model__lora_rank=2, steps=2)
    assert evaluate.evaluate(there, run, devices=ONE) == tiny.rows(run / "eval.jsonl")[1:]
    assert len(loop.train(there, run, devices=ONE)) == 2 and export.export(run, tmp_path / "out") == 2


def test_a_folder_of_evaluations_never_holds_two_models(evaluated, tmp_path):
    model, folder = tiny.write_model(tmp_path / "model"), tmp_path / "alone"
    first = evaluate.evaluate(evaluated(model__path=str(model)), folder, devices=ONE)
    safetensors.numpy.save_file(tiny.random_tensors(tiny.CONFIG, seed=1), model / "model.safetensors")
    second = evaluate.evaluate(evaluated(model__path=str(model)), folder, devices=ONE)
    (aside,) = folder.glob("superseded/*/eval.jsonl")
    assert tiny.rows(aside) == first != second == tiny.rows(folder / "eval.jsonl")


def test_a_model_s_hashes_follow_its_contents_and_not_its_files(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    before, tensors = identity.contents(ModelFiles(str(model))), tiny.random_tensors(tiny.CONFIG)
    (model / "model.safetensors").unlink()
    assert not identity.differing(before, identity.contents(ModelFiles(str(model))))

    where = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for part in set(where.values()):
        safetensors.numpy.save_file({name: tensors[name] for name in where if where[name] == part}, model / part)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (model / "config.json").write_text(json.dumps(tiny.CONFIG | {"_name_or_path": "elsewhere"}, indent=4))
    assert identity.contents(ModelFiles(str(model))) == before
    (model / "config.json").write_text(json.dumps(tiny.CONFIG | {"rope_theta": 5}))
    assert identity.differing(before, identity.contents(ModelFiles(str(model)))) == ["config.json"]


def test_of_a_large_model_little_is_read_but_some_of_every_tensor(tmp_path, monkeypatch):
    """100 GiB that take no room on the disk."""
    model, size, hashed = tiny.write_model(tmp_path / "model"), 2**30, []
    spans = {f"w{i}": [i * size, (i + 1) * size] for i in range(100)} | {"small": [100 * size, 100 * size + 64]}
    header = json.dumps(
        {name: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for name, (a, b) in spans.items()}
    )
    file, start = model / "model.safetensors", 8 + len(header)
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode())

    def with_a_byte_at(place):
        with file.open("r+b") as stream:
            stream.seek(start + place)
            stream.write(b"x")
        return identity.contents(ModelFiles(str(model)))["weights"]

    class Counting:
        def __init__(self, data=b"", sha256=identity.hashlib.sha256):
            self._digest = sha256(data)
            self.hexdigest = self._digest.hexdigest

        def update(self, data):
            hashed.append(len(data))
            self._digest.update(data)

    monkeypatch.setattr(identity.hashlib, "sha256", Counting)
    assert len({with_a_byte_at(place) for place in (100 * size + 63, 100 * size + 30, 58 * size - 1)}) == 3
    assert sum(hashed) / 3 < 2**27


REWARD = """
def reward(response, problem):
    from marks.rules import wanted
    return float(len(response) % 2 == wanted())
"""


@pytest.fixture
def own(tmp_path):
    """A reward that imports a package's module when it is called. That imports one of values alone."""
    (folder := tmp_path / "own/marks").mkdir(parents=True)
    (folder.parent / "reward.py").write_text(REWARD)
    (folder / "rules.py").write_text("from .values import PARITY\ndef wanted():\n    return PARITY\n")
    (folder / "values.py").write_text("PARITY = 1\nAPI_KEY = 'not for the run folder'\n")
    return folder.parent


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("reward.py", "==", " != ", "The reward's file has changed"),
        ("marks/values.py", "PARITY = 1", "PARITY  = 0", "The module marks.values, which the reward imports, has"),
    ],
)
@pytest.mark.slow
def test_an_edited_reward_is_refused_until_it_is_accepted(file, old, new, message, own, evaluated, tmp_path):
    def config(steps):
        return evaluated(task__reward=f"{own}/reward.py:reward", steps=steps)

    run = tmp_path / "run"
    loop.train(config(1), run, devices=ONE)
    before, scored = record(run), tiny.rows(run / "eval.jsonl")[-1]
    (own / file).write_text((own / file).read_text().replace(old, new))
    for use in (loop.train, evaluate.evaluate):
        with pytest.raises(UserError, match=message):
            use(config(1), run, devices=ONE)
    assert record(run) == before and "not for the run" not in json.dumps(before)

    (inverted,) = evaluate.evaluate(config(1), run, devices=ONE, accept_changes=True)
    assert inverted["avg"] == pytest.approx(1 - scored["avg"])
    loop.train(config(2), run, devices=ONE, accept_changes=True)
    loop.train(config(3), run, devices=ONE)
    code = {key: before[key] for key in ("reward_source", "reward_imports")}
    assert record(run)["changes"] == [{"step": 1, "what": "reward", "before": code}]
    assert "return PARITY" in code["reward_imports"]["marks.rules"] and code["reward_source"] == REWARD
    report.write([run], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "The reward was changed after step 1." in page and "series-0-reward-mark0" in page


def test_code_and_data_may_move(own, settings, tmp_path):
    loop.train(settings(task__reward=f"{own}/reward.py:reward", steps=1), tmp_path / "run", devices=ONE)
    moved, problems = own.rename(tmp_path / "moved"), shutil.copy(tmp_path / "problems.jsonl", tmp_path / "copy.jsonl")
    config = settings(task__reward=f"{moved}/reward.py:reward", task__train=str(problems))
    assert len(loop.train(config, tmp_path / "run", devices=ONE)) == 2 and not record(tmp_path / "run")["changes"]


def test_a_worker_that_is_replaced_does_not_take_up_an_edit(tmp_path):
    (file := tmp_path / "own.py").write_text("import os\ndef reward(response, problem):\n    os._exit(1)\n")
    with Grader(Reward(f"{file}:reward"), 1) as grader:
        grader.wait_until_ready()
        file.write_text("def reward(response, problem):\n    return 1\n")
        assert grader.submit("", Problem([], "")).result().status == "error"
        with pytest.raises(UserError, match="was edited while in use"):
            grader.submit("", Problem([], "")).result()


@pytest.mark.slow
def test_an_objective_s_module_is_seen_to_change_and_its_new_version_runs(settings, tmp_path):
    source = "import amount\ndef loss(logp, batch):\n    return -logp.mean(), {'amount': amount.VALUE}\n"
    (tmp_path / "own.py").write_text(source)
    (tmp_path / "amount.py").write_text("VALUE = 1")
    name, run = f"{tmp_path}/own.py:loss", tmp_path / "run"
    loop.train(settings(name, steps=1), run, devices=ONE)
    (tmp_path / "amount.py").write_text("VALUE = 22")
    with pytest.raises(UserError, match="The module amount, which the objective imports, has changed"):
        loop.train(settings(name), run, devices=ONE)
    assert [row["amount"] for row in loop.train(settings(name), run, devices=ONE, accept_changes=True)] == [1, 22]

    report.write([run], tmp_path / "page.html", tmp_path / "paper")
    plots = {file.stem for file in (tmp_path / "paper").glob("*.svg")}
    assert {name for name in plots if name.startswith(("own", "clipped"))} == {"own_1_amount"}


@pytest.mark.slow
def test_the_command_refuses_an_edited_tool_and_names_the_change_at_the_end(settings, tmp_path, capsys):
    (tool := tmp_path / "tool.py").write_text("def a(text, problem):\n    return '1'\n")
    flags = [processes.config_flag(settings(tool__name=f"{tool}:a", steps=1), tmp_path), f"--workdir={tmp_path}/run"]
    cli.main(flags)
    tool.write_text("def a(text, problem):\n    return '2'\n")
    with pytest.raises(SystemExit, match="The tool's file has changed"):
        cli.main([*flags, "--config.steps=2"])
    cli.main([*flags, "--config.steps=2", "--accept-changes"])
    assert "The tool was changed after step 1." in capsys.readouterr().out


@pytest.mark.slow
def test_carried_answers_keep_no_grade_of_an_earlier_reward(settings, tmp_path):
    (file := tmp_path / "own.py").write_text("def reward(response, problem):\n    return 0\n")
    keys = {"task__reward": f"{file}:reward", "rollout__spare_prompts": 3, "rollout__max_new_tokens": 44}
    loop.train(settings(steps=1, **keys), tmp_path / "run", devices=ONE)
    carried = json.loads((tmp_path / "run/checkpoints/1/progress/metadata").read_text())["carried"]
    assert np.any([[attempt["ended"] for attempt in group["attempts"]] for group in carried])
    file.write_text("def reward(response, problem):\n    return 1\n")
    assert loop.train(settings(**keys), tmp_path / "run", devices=ONE, accept_changes=True)[1]["reward"] == 1


def test_modules_are_found_however_python_finds_them(tmp_path, monkeypatch):
    """One is on the path only while it is imported. The other has a finder of its own, as after `pip install -e`."""
    for name in ("passing", "linked"):
        (tmp_path / f"{name}.py").write_text("def f(): pass")

    def find_spec(name, *_):
        return importlib.util.spec_from_file_location(name, tmp_path / "linked.py") if name == "linked" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, types.SimpleNamespace(find_spec=find_spec)])
    source = f"import sys\nsys.path.append('{tmp_path}')\nimport passing\nsys.path.pop()\ndef f(): import linked"
    (tmp_path / "main.py").write_text(source)
    assert list(own_code.run(tmp_path / "main.py")[1].imports) == ["linked", "passing"]
    del sys.modules["passing"]
