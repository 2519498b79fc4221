import dataclasses
import importlib.metadata
import json
import os
import subprocess
import sys

import needs
import pytest

from ripo_jax import cli, config_files, objectives
from ripo_jax.cluster import hardware
from ripo_jax.config import base, check
from ripo_jax.core.errors import UserError
from ripo_jax.models import weights


def small(model_dir):
    """Flags for the tiny model, and for a source that is quick to read."""
    return f"--config.model.path={model_dir}", "--config.task.train=arithmetic_test"


@pytest.mark.slow
def test_the_maths_recipe_trains_and_resumes_from_the_command_line(model_dir, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"prompt": "1+1", "answer": 2}\n')
    sizes = "rollout.prompts=2 rollout.max_prompt_tokens=8 rollout.max_new_tokens=4 train.minibatch_prompts=1"
    overrides = [
        f"model.path={model_dir}",
        "task.train=sums.jsonl",
        "task.eval=sums.jsonl",
        "task.workers=1",
        *sizes.split(),
    ]
    command = [sys.executable, needs.ROOT / "main.py", "--config=ripo_qwen", *(f"--config.{o}" for o in overrides)]
    for steps in ("1", "2"):
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        result = subprocess.run(
            [*command, "--config.steps", steps], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    (run,) = (tmp_path / "runs").iterdir()
    assert "before (step 0)" in result.stdout and "last (step 2)" in result.stdout and (run / "report.html").exists()
    assert "Resuming after step 1" in result.stderr and run.name in result.stdout
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [1, 2]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config=configs/quikstart.py", "neither a file nor a bundled config"),
        ("--config=quickstart:dicso", "Did you mean disco"),
        ("--config=quickstart:RIPO", "Did you mean ripo"),
        ("--config.learning_rate=1", "Did you mean train.learning_rate"),
        ("--config.train.steps=1", "Did you mean steps"),
        ("--config.delta_low=1", "Did you mean objective.delta_low"),
        ("--config.train.learning_rat=1", "Did you mean train.learning_rate"),
        ("--config.trian.learning_rate=1", "Did you mean train"),
        ("--config.train=1", "train is a section"),
        ("--config.objective.tau=5", "objective.tau"),
        ("--config.objective.micro_groups=3", "must divide a mini-batch's 4 groups"),
        ("--config=quickstart:nothing", "Known: ripo, disco, disco_b, grpo, .*trpa, ppo"),
        ("--config.objective.eps_low=0.2", "objective.eps_low has no effect"),
        ("--config.steps=1.5", "steps must be a whole number"),
        ("--config.train.learning_rate=nan", "train.learning_rate must be a number"),
        ("--config.rollout.temperature=0", "rollout.temperature must be a number above 0"),
        ("--config.model.dtype=float16", "auto or float32 or bfloat16"),
        ("--config.train.minibatch_prompts=3", "must divide rollout.prompts"),
        ("--config.mesh.tensor=3", "mesh.tensor"),
        ("--config.rollout.tensor=3", "rollout.tensor"),
        ("--config.rollout.cache_tokens=5", "rollout.cache_tokens"),
        ("--config.rollout.max_new_tokens=5000", "the model's context is 4096"),
        ("--config.rollout.max_prompt_tokens=1", "longer than rollout.max_prompt_tokens"),
        ("--config.model.path=/no/such/model", "model.path=/no/such/model is not a folder"),
        ("--config.model.path=.", "has no config.json"),
        ("--config.task.train=absent.jsonl", "'absent.jsonl' is not a file"),
        ("--config.task.reward=absent.py:f", "no file absent.py"),
        ("--workdir=s3://bucket/run", "neither a local path nor one that begins with gs://"),
        ("--config.train.attention=splash", "does not run on cpu.*Choose from: auto, xla"),
        ("--from=elsewhere", "a run's folder and a step"),
        ("--from=elsewhere:5", "is not the folder of a run"),
    ],
)
def test_a_mistake_is_explained_before_weights_load(argument, message, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(weights, "load")
    with pytest.raises(SystemExit, match=message) as stop:
        cli.main(["--config=quickstart", *small(model_dir), argument])
    assert len(str(stop.value).splitlines()) <= 3 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config=quickstart --steps=3", "train: error: unrecognized arguments: --steps=3. Any config key can be set"),
        ("eval runs/first", "[--workdir WORKDIR]"),
    ],
)
def test_a_stray_argument_gets_its_command_s_usage(words, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["prompt, completion", "source, solution, truth", "response"])
def test_a_reward_with_other_arguments_shows_before_weights_load(arguments, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(weights, "load")
    (tmp_path / "own.py").write_text(f"def f({arguments}, **kwargs):\n    return 1")
    with pytest.raises(SystemExit, match=rf"takes \({arguments}\), which is no known shape"):
        cli.main(["--config=quickstart", *small(model_dir), "--config.task.reward=own.py:f"])


def test_a_model_that_cannot_fit_is_refused(model_dir, monkeypatch):
    monkeypatch.setattr(hardware, "_chip", lambda device: hardware.Chip("small", "gpu", 50_000))
    with pytest.raises(SystemExit, match="Use model.lora_rank, or more devices"):
        cli.main(["--config=quickstart", *small(model_dir)])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(logp, batch):\n    return logp.summ()", "own.py, line 2: AttributeError"),
        ("def f(logp, batch):\n    return (logp - batch.ref_logp).sum()", "needs_reference = True"),
        ("def f(logp, batch):\n    return logp", "must return a scalar loss"),
        ("def f(logp, batch, width):\n    pass", "width needs a default"),
        ("def f(logp, batch, state=0):\n    return logp.sum(), {}, 0.5", "must be like the default"),
        ("def f(logp, batch):\n    return logp.sum(), logp", "dict of metrics"),
        ("def f(logp, batch):\n    return logp.sum(), {'a': 'b'}", "metric a must be a number"),
        ("def f(logp, batch):\n    return batch.mask.sum()", "own.py: TypeError"),
        ("import jax\ndef f(logp, batch, state=jax.random.key(0)):\n    pass", "batch.key"),
        ("def g(logp, batch):\n    pass", "defines no function f"),
    ],
)
def test_a_fault_in_an_own_objective_shows_before_weights_load(source, message, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(weights, "load")
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(SystemExit, match=message):
        cli.main(["--config=quickstart:own.py:f", *small(model_dir)])


@pytest.mark.parametrize(
    "recipe",
    [
        "quickstart",
        "ripo_qwen",
        "ripo_llama",
        "disco_r1",
        "ppo_gsm8k",
        "ripo_code",
        "ripo_search",
        "study",
        "char_count",
        "char_count_cpu",
    ],
)
def test_every_recipe_takes_every_objective(recipe):
    assert [config_files.load(f"{recipe}:{name}", {}).objective["name"] for name in objectives.NAMES] == list(
        objectives.NAMES
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("ripo_qwen:grpo", {"agg": "token_mean", "dual_clip": 3, "kl_coef": 0}),
        ("ripo_llama:dapo", {"eps_high": 0.28, "dynamic_sampling": True, "overlong_factor": 1}),
        ("disco_r1:grpo", {"agg": "seq_mean", "dual_clip": None, "kl_coef": 0.001, "entropy_coef": 0}),
        ("disco_r1:grpo_er", {"kl_coef": 0.001, "entropy_coef": 0.001}),
        ("disco_r1:dapo", {"dynamic_sampling": False, "overlong_buffer": 1024}),
        ("ppo_gsm8k", {"advantage": "gae", "dual_clip": 3, "agg": "token_mean"}),
    ],
)
def test_each_paper_s_baselines_have_its_settings(spec, expected):
    assert expected.items() <= config_files.load(spec, {}).objective.items()


def test_switching_a_part_off_drops_the_recipe_s_settings_for_it():
    assert "overlong_buffer" not in config_files.load("disco_r1:dapo", {"objective.overlong_factor": "0"}).objective


def test_a_fault_in_a_config_file_names_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return nothing\n")
    with pytest.raises(SystemExit, match="mine.py, line 2: NameError"):
        cli.main([f"--config={tmp_path}/mine.py"])


@pytest.mark.parametrize(
    ("line", "message"), [("config.objective.name = objective", "cannot be changed"), ("", "ignores the objective")]
)
def test_one_objective_never_runs_under_another_s_name(line, message, tmp_path):
    head = "from ripo_jax.config_files import recipe\ndef get_config(objective):\n    config = recipe('quickstart')"
    (tmp_path / "mine.py").write_text(f"{head}\n    {line}\n    return config")
    with pytest.raises(SystemExit, match=message):
        cli.main([f"--config={tmp_path}/mine.py:grpo"])


@pytest.mark.parametrize(
    ("name", "keys", "bounds"),
    [
        ("grpo", {"clip": "dapo"}, (0.8, 1.28)),
        ("dcpo", {"clip": "fixed", "eps_high": "0.3"}, (0.8, 1.3)),
        ("grpo", {"clip": "dapo", "eps_high": 0.2}, (0.8, 1.2)),
        ("grpo", {"clip": "ripo"}, (1 - 0.05**0.5, 1 + 0.05**0.5)),
        ("gspo", {"clip": "dcpo"}, (0.8, 0.5 + 1.8**0.5 / 2)),
    ],
)
def test_another_clip_brings_its_own_eps(name, keys, bounds):
    config = config_files.load(f"quickstart:{name}", {f"objective.{key}": value for key, value in keys.items()})
    assert [float(x) for x in objectives.make(**config.objective).bounds(0.0)] == pytest.approx(bounds)
    for order in (list(keys), list(reversed(keys))):
        in_a_file = config_files.recipe("quickstart", name).lock()
        for key in order:
            setattr(in_a_file.objective, key, keys[key])
        assert check(in_a_file) == config


def test_an_eps_that_was_passed_to_base_outlives_a_change_of_clip():
    values = base("grpo", eps_high=0.4)
    values.objective.clip = "dapo"
    assert [float(x) for x in objectives.make(**values.objective).bounds(0.0)] == pytest.approx((0.8, 1.4))


def test_a_changed_copy_of_a_config_gets_its_objective_s_defaults():
    config = config_files.load("quickstart:disco")
    assert check(dataclasses.replace(config, objective={"name": "disco"})) == config
    for objective, message in (({}, "objective.name is not set"), ("grpo", "objective is a section")):
        with pytest.raises(UserError, match=message):
            check(dataclasses.replace(config, objective=objective))


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out.strip() == importlib.metadata.version("ripo-jax")


def test_overrides_take_the_type_of_their_key():
    texts = {"objective.name": "disco", "objective.tau": "5", "train.grad_clip": "None", "train.mask_truncated": "True"}
    config = config_files.load("ripo_qwen", texts | {"task.instruction": "none", "steps": "1e3"})
    assert (config.objective["tau"], config.train.grad_clip, config.train.mask_truncated) == (5.0, None, True)
    assert (config.task.instruction, config.steps) == ("none", 1000) and "delta_low" not in config.objective


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("ripo_qwen", ("ripo", 300, 16, 1e-6, 15360, 1.0)),
        ("ripo_llama", ("ripo", 300, 16, 1e-6, 15360, 1.0)),
        ("disco_r1", ("disco", 1400, 32, 2e-6, 8192, 0.6)),
    ],
)
def test_recipes_have_the_papers_settings(recipe, expected):
    c = config_files.load(recipe, {})
    train, rollout = c.train, c.rollout
    assert (
        c.objective["name"],
        c.steps,
        train.minibatch_prompts,
        train.learning_rate,
        rollout.max_new_tokens,
        rollout.temperature,
    ) == expected
    assert (rollout.prompts, rollout.group_size, rollout.max_prompt_tokens, train.weight_decay, train.grad_clip) == (
        128,
        8,
        1024,
        0.01,
        1,
    )
