"""The public names, and the examples that use them."""

import dataclasses
import inspect
import pkgutil
import re
import runpy
import subprocess
import sys

import needs
import numpy as np
import pytest
import tiny
import twins

import ripo_jax
from ripo_jax import cli, config_files, objectives
from ripo_jax.objectives import own
from ripo_jax.training import export

EXAMPLES = needs.ROOT / "examples"
IN_MODULES = [
    "config.base",
    "config_files.load",
    "config_files.recipe",
    "reporting.report.write",
    "tasks.sources.BOX_INSTRUCTION",
]
PAGE = (needs.ROOT / "docs/library.md").read_text().replace('"', "'")
TRAINER_METHODS = ["sample", "update", "step", "run", "evaluate", "generate", "export", "save", "close"]


def example(name, monkeypatch, capsys, *words):
    """What the script prints, and its globals."""
    monkeypatch.setattr(sys, "argv", [name, *words])
    defined = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out.strip(), defined


@pytest.mark.parametrize("module", [ripo_jax, objectives])
def test_the_manual_has_every_public_name_with_its_signature(module):
    for name in set(module.__all__) - {"objectives"}:
        value = getattr(module, name)
        assert f"`{name}{bare(value) if inspect.isfunction(value) else ''}`" in PAGE, name
    assert f"`Policy.sample{bare(ripo_jax.Policy.sample)}`" in PAGE


def test_the_manual_has_the_trainer_s_signatures_and_places_each_other_member():
    assert f"`Trainer{bare(ripo_jax.Trainer)}`" in PAGE
    for name in TRAINER_METHODS:
        assert f"| `{name}{bare(getattr(ripo_jax.Trainer, name))}` |" in PAGE, name
    for name in set(vars(ripo_jax.Trainer)) - set(TRAINER_METHODS):
        assert name.startswith("_") or f"`{name}`" in PAGE, name


def test_the_manual_has_the_fields_of_the_records():
    for record in (ripo_jax.Problem, ripo_jax.Episode, ripo_jax.Group):
        for field in dataclasses.fields(record):
            assert f"`{field.name}`" in PAGE, (record, field.name)
    assert f"`rescored{bare(ripo_jax.Group.rescored)}`" in PAGE


@pytest.mark.parametrize("name", IN_MODULES)
def test_the_manual_has_the_public_names_of_the_modules(name):
    value = pkgutil.resolve_name(f"ripo_jax.{name}")
    assert f"`{name}{bare(value) if inspect.isfunction(value) else ''}`" in PAGE


def test_the_walk_through_a_step_links_each_name_to_its_file():
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./(ripo_jax/[\w/]+)\.py\)", (needs.ROOT / "docs/step.md").read_text())
    assert len(links) > 20
    for name, path in links:
        module = path.replace("/", ".")
        assert pkgutil.resolve_name(f"{module}:{name}").__module__ == module, name


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("config.base", "objective"),
        ("config_files.load", "spec overrides"),
        ("config_files.recipe", "name objective"),
        ("objectives.make", "name"),
        (
            "objectives.Batch",
            "old_logp mask rewards ref_logp entropy sampler_logp values advantages returns levels problems key "
            "state max_len",
        ),
        ("training.loop.train", "config workdir devices branch"),
        ("reporting.report.write", "runs out paper"),
    ],
)
def test_released_calls_work_by_position_and_by_keyword(name, released):
    """Users' programs pass these arguments, so the list changes only with an upgrade step for them."""
    signature = inspect.signature(pkgutil.resolve_name(f"ripo_jax.{name}"))
    arguments = {word: word for word in released.split()}
    assert signature.bind(*arguments).arguments == signature.bind(**arguments).arguments == arguments


def bare(function):
    """Its signature, without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def test_importing_the_package_loads_nothing():
    script = "import sys, ripo_jax; ripo_jax.Problem, ripo_jax.UserError; print(*sys.modules)"
    assert not {"jax", "numpy"} & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_trainer_loads_no_other_framework():
    script = "import sys; from ripo_jax import Trainer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "jax" in loaded and not {"torch", "tensorflow", "matplotlib"} & set(loaded)


def test_examples_and_configs_use_only_public_names():
    public = {*ripo_jax.__all__, *IN_MODULES, "config_files", *(f"objectives.{name}" for name in objectives.__all__)}
    for file in [*EXAMPLES.glob("*.py"), *needs.ROOT.glob("configs/*.py")]:
        text = file.read_text()
        used = re.findall(r"(?<!from )\bripo_jax\.(\w+)", text) + re.findall(r"\bconfig_files\.\w+", text)
        for module, names in re.findall(r"from ripo_jax\.?(\S*) import (.*)", text):
            used += [f"{module}.{name}".lstrip(".") for name in names.split(", ")]
        assert set(used) <= public, file


def test_a_config_may_be_a_path_with_nested_overrides(tmp_path):
    nested = config_files.load(needs.ROOT / "configs/disco_r1.py", {"train": {"learning_rate": 3e-6}})
    assert nested == config_files.load("disco_r1", {"train.learning_rate": 3e-6})
    assert (nested.train.learning_rate, nested.train.minibatch_prompts) == (3e-6, 32)
    with pytest.raises(ripo_jax.UserError, match=r"config_files.load\('quickstart'\)"):
        ripo_jax.train("quickstart", tmp_path)
    with pytest.raises(ripo_jax.UserError, match="steps must be"):
        ripo_jax.train(dataclasses.replace(nested, steps=-1), tmp_path)


def test_the_names_that_an_own_objective_cannot_give_a_parameter_do_not_grow():
    """A name added here would break users' functions that have it. New members of `Objective` need an underscore."""
    assert {name for name in [*dir(own.Own), *dir(own.DynamicSampling)] if not name.startswith("_")} == {
        *("micro_groups", "tis_cap", "dynamic_sampling", "min_mixed", "max_rounds", "inputs", "loss", "initial_state"),
        *("prepare", "next_state", "separable", "needs_reference", "needs_critic", "idle", "cuts", "fractions"),
        *("outcomes", "check_rewards"),
    }


@pytest.mark.slow
def test_a_run_opens_without_the_file_of_its_objective(settings, tmp_path):
    (file := tmp_path / "own.py").write_text("def loss(logp, batch, weight=1.0):\n    return -weight * logp.sum()\n")
    run, problems = tmp_path / "run", str(tmp_path / "problems.jsonl")
    ripo_jax.train(settings(f"{file}:loss", steps=1), run)
    file.unlink()
    assert len(ripo_jax.load_policy(run).sample(["1+2"], max_new_tokens=2)) == 1
    assert export.export(run, tmp_path / "out") == 1
    cli.main(["eval", f"--workdir={run}", f"--config.task.eval={problems}", "--config.eval.samples=1"])
    assert [row["step"] for row in tiny.rows(run / "eval.jsonl")] == [1]
    assert len(ripo_jax.train(settings(), tmp_path / "branch", branch=f"{run}:1")) == 2


def test_evaluating_a_folder_with_no_run_says_so(settings, tmp_path, caplog):
    config = settings(task__eval=str(tmp_path / "problems.jsonl"), eval__samples=1)
    (tmp_path / "frist/xla").mkdir(parents=True)  # as a refused command leaves it, on several hosts
    for step, warnings in ((0, 0), (None, 1)):
        (row,) = ripo_jax.evaluate(config, tmp_path / "frist", step=step)
        assert (row["step"], caplog.text.count("holds no training run")) == (0, warnings)


def test_a_policy_samples_with_the_model_s_own_log_probs(model_dir):
    policy, chat = ripo_jax.load_policy(model_dir), [{"role": "user", "content": "1+2"}]
    groups = policy.sample(["1+2", chat], 4, max_new_tokens=9, temperature=0.7)
    prompt, model = [tiny.TOKENS.index(token) for token in ("<s>", *"1+2=")], tiny.load(model_dir)
    assert [len(group) for group in groups] == [4, 4] and policy.sample([]) == []
    for sample in groups[0] + groups[1]:
        assert sample.finished == (sample.tokens[-1] in (tiny.EOS, tiny.END))
        assert sample.text == "".join(tiny.TOKENS[i] for i in sample.tokens if i not in (tiny.EOS, tiny.END))
        expected = twins.scores(model, *twins.padded([prompt], [sample.tokens], 9), 0.7)[0][0]
        np.testing.assert_allclose(sample.logp, expected[: len(sample.tokens)], atol=1e-4)
    for seed, same in ((0, True), (1, False)):
        again = policy.sample(iter(["1+2", chat]), 4, max_new_tokens=9, temperature=0.7, seed=seed)
        assert ([x.text for x in again[0]] == [x.text for x in groups[0]]) == same


@pytest.mark.parametrize(
    ("prompts", "how", "message"),
    [
        ("1+2", {}, r"pass \[prompt\]"),
        ([{"role": "user", "content": "1"}], {}, r"pass \[prompt\]"),
        ([[{"role": "user", "text": "1"}]], {}, "with a role and content"),
        ([[]], {}, "with a role and content"),
        ([12], {}, "A prompt is a text"),
        (["1"], {"max_new_tokens": None}, "max_new_tokens must be"),
        (["1"], {"seed": None}, "seed must be"),
        (["1"], {"samples": 0}, "samples must be"),
        (["1"], {"temperature": -1}, "temperature must be"),
        (["1"], {"max_new_tokens": 5000}, "the context is 4096"),
    ],
)
def test_a_mistake_in_sampling_is_explained(prompts, how, message, model_dir):
    with pytest.raises(ripo_jax.UserError, match=message):
        ripo_jax.load_policy(model_dir).sample(prompts, **how)


@pytest.mark.parametrize("source", ["runs/frist", "."])
def test_a_folder_that_is_neither_run_nor_model_is_explained(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ripo_jax.UserError, match="not the folder of a run, so it was tried as a model"):
        ripo_jax.load_policy(source)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_s_policy_is_the_one_that_drew_its_next_step(rank, settings, model_dir, tmp_path):
    config = settings(steps=1, train__learning_rate=0.03, model__lora_rank=rank)
    ripo_jax.train(config, tmp_path / "run")
    export.export(tmp_path / "run", tmp_path / "out", dtype="float32")
    sources = [(tmp_path / "run", None), (tmp_path / "out", None), (tmp_path / "run", 0), (model_dir, None)]
    policies = (ripo_jax.load_policy(source, step=step) for source, step in sources)
    last, exported, first, original = (
        policy.sample(["1+2"], max_new_tokens=1, temperature=0)[0][0].logp for policy in policies
    )
    assert last == pytest.approx(exported, abs=1e-4) and first == pytest.approx(original, abs=1e-4)
    assert last != pytest.approx(first, abs=1e-2)


@pytest.mark.parametrize("objective", ["ripo", "disco", "dcpo", "grpo_er"])
def test_the_losses_teach_a_table_in_another_loop(objective, monkeypatch, capsys):
    printed, _ = example("losses_in_another_trainer", monkeypatch, capsys, objective)
    rewards = [float(line.split()[-1]) for line in printed.splitlines()]
    assert rewards[0] < 0.2 and rewards[-1] > 0.7


def test_the_example_s_objective_loads_from_its_file():
    batch = objectives.Batch(np.full((1, 3, 1), -2.0), np.ones((1, 3, 1)), np.array([[1.0, 0, 0]]))
    objective = objectives.make(f"{EXAMPLES / 'own_objective.py'}:leave_one_out")
    loss, metrics = objective(np.array([[[-1.0], [-2], [-2]]]), batch)
    assert (loss, metrics["capped"]) == pytest.approx(((2 * 1 - 0.5 * 2 - 0.5 * 2) / 3, 1 / 3))


@pytest.fixture
def one_step_of(model_dir, tmp_path, monkeypatch, capsys):
    """Runs an example on the tiny model, checks what it prints, and returns its globals."""

    def run(name, expected):
        monkeypatch.chdir(tmp_path)
        printed, defined = example(name, monkeypatch, capsys, f"model.path={model_dir}", "steps=1", "task.workers=1")
        assert re.fullmatch(expected, printed)
        assert not list(tmp_path.iterdir())
        return defined

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("own_loop", r"step 1: kept 8 of 16 groups, loss -?[\d.]+"),
        ("own_objective", "step 1: reward .* capped"),
        ("train_and_sample", r"step 1: [\d.]+% of 16 held-out sums\n\[.*\]"),
    ],
)
def test_an_example_runs(name, expected, one_step_of):
    one_step_of(name, expected)


@pytest.mark.slow
def test_the_example_s_reward_prefers_brief_answers(one_step_of):
    brief = one_step_of("own_reward", r"step 1: reward -0\.\d+, [\d.]+ tokens")["brief"]
    rewards = [brief(text, ripo_jax.Problem([], "42")) for text in ("42", "It is 42.", "41")]
    assert rewards == pytest.approx([1, 0.93, -0.02])


@pytest.mark.slow
def test_the_example_s_tool_adds(one_step_of):
    add = one_step_of("own_tool", "step 1: reward .* calls an answer")["add"]
    assert add("12 + 30", ripo_jax.Problem([], "42")) == "42"
