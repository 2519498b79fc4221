"""Every vector that the authors' own code computed.

Compiling is most of the time here, and without `jit` each operation is compiled again for each shape. So all losses are
checked under `jit`, padded to one shape, and those of the widest case also without it, as they were recorded.
"""

import dataclasses
import functools
import json

import chex
import jax
import jax.numpy as jnp
import needs
import numpy as np
import pytest

from ripo_jax import objectives
from ripo_jax.models import head
from ripo_jax.objectives import clip_cov, overlong

REFERENCE = json.loads((needs.ROOT / "tests/data/objectives.json").read_text())
CASES = {case["name"]: case for case in REFERENCE["cases"]}
ENTRIES = {f"{name}-{entry['id']}": (case, entry) for name, case in CASES.items() for entry in case["losses"]}
FIELDS = {field.name for field in dataclasses.fields(objectives.Batch)}
SHAPE = (6, 8, 9)  # holds every case

assert_matches = functools.partial(np.testing.assert_allclose, rtol=1e-7, atol=1e-9)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["eager", "jitted"])
def run(request):
    return jax.jit if request.param == "jitted" else lambda function: function


def floats(values):
    return np.array(values, float)


def batch_of(case):
    return objectives.Batch(**{name: floats(value) for name, value in case["inputs"].items() if name in FIELDS})


def advantage_settings(name, params):
    if name == "dapo_overlong":
        return {"overlong_factor": 1, "overlong_buffer": params["buffer"], "max_len": params["max_len"]}
    settings = {"std_eps" if key == "eps" else key: value for key, value in params.items()}
    return {"advantage": name.removesuffix("_discounted"), **settings}


def objective_of(case, entry):
    name = entry["objective"].replace("clipped", "grpo")
    params = entry["params"]
    if entry["advantage"] and name != "gpg":
        params = params | advantage_settings(entry["advantage"], case["advantages"][entry["advantage"]]["params"])
    return objectives.make(name, **params)


def padded(values):
    return np.pad(values, [(0, size - own) for size, own in zip(SHAPE, np.shape(values), strict=False)])


def evaluate(objective, logp, batch):
    return jax.value_and_grad(objective, has_aux=True)(logp, batch)


evaluate_jitted = jax.jit(evaluate, static_argnums=0)


def assert_loss_matches(result, entry, expected_grad):
    (loss, metrics), grad = result
    chex.assert_type([loss, grad], jnp.float64)
    assert_matches(grad, expected_grad)
    if entry["loss"] is not None:
        assert_matches(loss, entry["loss"])
    if "kl" in entry:
        assert_matches(metrics["constraint_kl"], np.mean(entry["kl"]))


def assert_jitted_loss_matches(objective, case, entry):
    """Cases share an objective's program, so all get the same fields. A case's absent ones are NaN."""
    fields = {name: np.full(SHAPE, np.nan) for name in ("ref_logp", "entropy", "values")}
    fields["levels"] = np.full(SHAPE[:2], np.nan)
    fields |= {name: padded(floats(value)) for name, value in case["inputs"].items() if name in FIELDS}
    result = evaluate_jitted(objective, padded(floats(case["inputs"]["logp"])), objectives.Batch(**fields))
    assert_loss_matches(result, entry, padded(entry["grad"]))


@pytest.mark.parametrize("key", ENTRIES)
def test_losses(key, monkeypatch):
    case, entry = ENTRIES[key]
    if "dropped" in entry and entry["params"]["rate"] < 1:
        monkeypatch.setattr(clip_cov, "_draw", lambda *_: padded(np.array(entry["dropped"], bool)))
    assert_jitted_loss_matches(objective_of(case, entry), case, entry)


@pytest.mark.parametrize("entry", CASES["wide"]["losses"], ids=lambda entry: entry["id"])
def test_losses_without_jit(entry, monkeypatch):
    case = CASES["wide"]
    objective = objective_of(case, entry)
    logp = floats(case["inputs"]["logp"])
    batch = batch_of(case)
    if "dropped" in entry:
        inputs = objective.inputs(logp, batch)
        candidates = objective.clip_cov.candidates(*inputs, objective.cuts(*inputs))
        np.testing.assert_array_equal(candidates, entry["candidates"])
        dropped = objective(logp, batch)[1]["dropped_share"] * batch.mask.sum()
        assert dropped == pytest.approx(np.sum(entry["dropped"]))
        if entry["params"]["rate"] < 1:
            monkeypatch.setattr(clip_cov, "_draw", lambda *_: np.array(entry["dropped"], bool))
    assert_loss_matches(evaluate(objective, logp, batch), entry, entry["grad"])


@pytest.mark.parametrize(
    ("key", "name", "params"),
    [
        *((f"wide-{name}", name, {}) for name in ("ripo", "grpo", "grpo_er", "dapo", "gmpo", "gppo", "gpg", "trpa")),
        ("violated-gspo", "gspo", {}),
        ("wide-dr_grpo", "dr_grpo", {"max_len": 14}),
        ("wide-dcpo", "dcpo", {"advantage": "group_std"}),
        ("wide-clip_cov_all", "clip_cov", {"rate": 1, "eps_low": 0.2, "eps_high": 0.2}),
        ("violated-disco_logl", "disco", {}),
        ("violated-disco_ratio", "disco", {"score": "ratio"}),
        ("violated-discob_logl", "disco_b", {}),
        ("ppo-ppo_ppo_clip_gae", "ppo", {}),
        *((f"ppo-ppo_{clip}_clip_gae", "ppo", {"clip": clip}) for clip in ("dapo", "dcpo", "ripo")),
    ],
)
def test_defaults_are_the_published_settings(key, name, params):
    assert_jitted_loss_matches(objectives.make(name, **params), *ENTRIES[key])


@pytest.mark.parametrize(
    ("case_name", "run"), [*((name, "jitted") for name in CASES), ("wide", "eager"), ("ppo", "eager")], indirect=["run"]
)
def test_advantages(case_name, run):
    case = CASES[case_name]
    for name, entry in case["advantages"].items():
        batch = run(objectives.make("grpo", **advantage_settings(name, entry["params"])).prepare)(batch_of(case))
        live = batch.mask if "returns" in entry else 1
        assert_matches(batch.advantages, live * floats(entry["value"]))
        if "returns" in entry:
            assert_matches(batch.returns, live * floats(entry["returns"]))


@pytest.mark.parametrize(
    "entry", CASES["ppo"]["value_losses"], ids=lambda entry: f"{entry['advantage']}{entry['params']}"
)
def test_value_losses(entry, run):
    case = CASES["ppo"]
    batch = batch_of(case).replace(returns=floats(case["advantages"][entry["advantage"]]["returns"]))
    evaluate = run(jax.value_and_grad(functools.partial(objectives.value_loss, **entry["params"])))
    loss, grad = evaluate(floats(case["inputs"]["new_values"]), batch)
    assert_matches(loss, entry["loss"])
    assert_matches(grad, entry["grad"])


def of_rewards(rewards, **fields):
    ones = np.ones((*np.shape(rewards), 1))
    return objectives.Batch(-ones, ones, floats(rewards), **fields)


def test_advantages_of_real_rewards(run):
    for entry in REFERENCE["real_rewards"]["results"]:
        objective = objectives.make("grpo", **advantage_settings(entry["name"], entry["params"]))
        assert_matches(
            run(objective.prepare)(of_rewards(REFERENCE["real_rewards"]["rewards"])).advantages, entry["value"]
        )


def test_dcpo_over_successive_visits(run):
    dcpo = objectives.make("dcpo")
    visits = REFERENCE["dcpo_advantage"]["visits"]
    problems = np.array([5, 0, 2, 3])
    state = dcpo.initial_state(6)
    for visit in visits:
        batch = run(dcpo.prepare)(of_rewards(visit["rewards"], problems=problems, state=state))
        state = batch.state
        assert_matches(batch.advantages, visit["value"])
        assert_matches(np.array([state.mean, state.std])[:, problems], [visit["mean"], visit["std"]])

    rewards, values = (np.concatenate([visit[key] for visit in visits]) for key in ("rewards", "value"))
    in_one_step = of_rewards(rewards, problems=np.tile(problems, len(visits)), state=dcpo.initial_state(6))
    assert_matches(run(dcpo.prepare)(in_one_step).advantages, values)
    assert_matches(run(dcpo.prepare)(of_rewards(visits[0]["rewards"])).advantages, visits[0]["value"])


def test_the_overlong_penalty(run):
    entry = REFERENCE["overlong_penalty"]
    penalty = run(functools.partial(overlong.penalty, **entry["params"]))
    assert_matches(penalty(floats(entry["lengths"])), entry["value"])


def test_clip_bounds(run):
    for entry in REFERENCE["clip_bounds"]["results"]:
        bounds = run(objectives.make("grpo", **entry["params"]).bounds)(floats(REFERENCE["clip_bounds"]["old_logp"]))
        assert_matches(bounds, [entry["low"], entry["high"]])


def test_entropy_and_its_gradient(run):
    entry = REFERENCE["entropy"]
    entropy = run(lambda logits: head.normaliser_and_entropy(logits)[1])
    assert_matches(entropy(floats(entry["logits"])), entry["value"])
    assert_matches(run(jax.grad(lambda logits: entropy(logits).sum()))(floats(entry["logits"])), entry["grad_of_sum"])
