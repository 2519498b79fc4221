"""Muon and own optimizers: their steps, their states, and what is refused."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import needs
import numpy as np
import optax
import pytest
import tiny

from ripo_jax import config, storage
from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.learner import update_rules
from ripo_jax.learner.learner import LearnerState
from ripo_jax.learner.optimizer import Optimizer, Trainable
from ripo_jax.models import families, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer
from ripo_jax.planning.layout import Layout
from ripo_jax.rollout.progress import Progress
from ripo_jax.training import checkpoints, checksums
from ripo_jax.training.saving import Saver
from ripo_jax.training.trainer import Trainer

ARCH = Architecture.from_config(tiny.CONFIG | {"tie_word_embeddings": False})
LORA_CRITIC = dataclasses.replace(ARCH, lora_rank=4, critic=True)
MUON = config.Train(optimizer="muon", weight_decay=0.1, grad_clip=None, adam_beta1=0.8, adam_beta2=0.9, adam_eps=0.01)
RATE = 0.1


def own(function, **keys):
    return update_rules.of(config.Train(optimizer="<python>:f", **keys), function)


def drawn(arch, seed):
    """Each layer has a size of its own, so a norm over all layers would show."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(size=x.shape).T * np.arange(1, x.shape[0] + 1) / x.shape[0]).T.astype(np.float32)
        for name, x in update_rules.shapes(arch).items()
    }


def placed(optimizer, arrays):
    return jax.device_put(arrays, jax.tree.map(lambda x: x.sharding, optimizer.abstract_weights))


def stepped(optimizer, arch, seeds, state=None):
    state = state or optimizer.init(Transformer(arch, placed(optimizer, drawn(arch, 0))))
    for seed in seeds:
        state, *_ = optimizer.apply(state, placed(optimizer, drawn(arch, seed)), RATE)
    return state


def tensors(arch, arrays):
    """As Hugging Face and PEFT have them: one for each layer."""
    table = weights.table(arch)
    return {
        (table[name].sources or [name] * arch.layers)[i] + f"/{i}": np.array(x, np.float64)
        for name, array in arrays.items()
        for i, x in enumerate(np.reshape(array, (-1, *array.shape[table[name].stacked :])))
    }


def is_hidden_matrix(name):
    return "_proj.weight" in name or "_lora_" in name or "mlp.gate.weight" in name


def muon_by_svd(w, grads):
    """Newton-Schulz is a polynomial in the singular values."""
    momentum = 0
    for g in grads:
        momentum = 0.95 * momentum + 0.05 * g
        u, s, v = np.linalg.svd(0.95 * momentum + 0.05 * g, full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        w = w - RATE * (0.2 * np.sqrt(max(w.shape)) * (u * s) @ v + 0.1 * w)
    return w


def adamw(w, grads):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        w = w - RATE * (m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 0.01) + 0.1 * w)
    return w


@pytest.mark.parametrize(
    ("arch", "shape"),
    [(ARCH, (1, 2, 2)), (LORA_CRITIC, (1, 1, 1)), (Architecture.from_config(tiny.CONFIG | tiny.MIXTURE), (1, 2, 2))],
    ids=["whole", "lora critic", "experts"],
)
def test_muon_orthogonalises_each_layer_s_matrices_and_leaves_the_rest_to_adamw(arch, shape):
    after = stepped(Optimizer(arch, tiny.mesh(*shape), update_rules.of(MUON)), arch, [1, 2])
    start, *grads = (tensors(arch, drawn(arch, seed)) for seed in range(3))
    for name, found in tensors(arch, after.model.weights).items():
        twin = muon_by_svd if is_hidden_matrix(name) else adamw
        np.testing.assert_allclose(found, twin(start[name], [g[name] for g in grads]), atol=2e-5, err_msg=name)


@pytest.mark.slow
def test_muon_is_torch_s_up_to_its_bfloat16():
    torch, _ = needs.oracle()
    after = stepped(Optimizer(ARCH, tiny.mesh(1, 2, 2), update_rules.of(MUON)), ARCH, [1, 2])
    ours = tensors(ARCH, after.model.weights)
    start, *grads = (tensors(ARCH, drawn(ARCH, seed)) for seed in range(3))
    for name in filter(is_hidden_matrix, start):
        theirs = torch.tensor(start[name])
        optimizer = torch.optim.Muon([theirs], RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for g in grads:
            theirs.grad = torch.tensor(g[name])
            optimizer.step()
        assert np.linalg.norm(ours[name] - theirs.numpy()) < 0.03 * np.linalg.norm(ours[name] - start[name]), name


def test_each_weight_has_its_kind():
    found = update_rules.kinds(
        dataclasses.replace(ARCH, family=families.FAMILIES["qwen3"], biased=("q", "k", "v", "out"))
    )
    assert {kind: {name for name in found if found[name] == kind} for kind in found.values()} == {
        "matrix": {"q", "k", "v", "out", "gate", "up", "down"},
        "embedding": {"embedding"},
        "head": {"head"},
        "norm": {"attention_norm", "mlp_norm", "final_norm", "q_norm", "k_norm"},
        "bias": {"q_bias", "k_bias", "v_bias", "out_bias"},
    }


def unusual(learning_rate, kinds):
    """Factored, masked, bfloat16 and empty arrays, several counts, a random key, a Python number, and the weights."""

    def keep(weights):
        return {"first/weights": weights, "empty": jnp.zeros(0), "flag": True, "number": 0.5}

    matrices = optax.adafactor(learning_rate, min_dim_size_to_factor=8, momentum=0.9, dtype_momentum=jnp.bfloat16)
    rest = optax.chain(
        optax.masked(optax.add_noise(0.1, 0.5, key=0), {name: name == "head" for name in kinds}),
        optax.adam(lambda count: learning_rate / (1 + count)),
    )
    return optax.chain(
        optax.GradientTransformation(keep, lambda grads, state, _: (grads, state)),
        optax.partition({True: matrices, False: rest}, {name: name in ("q", "out") for name in kinds}),
    )


@pytest.mark.parametrize("function", [optax.sgd, unusual])
def test_any_state_is_stored_verified_and_resumed_exactly(function, tmp_path):
    small = dataclasses.replace(ARCH, biased=())
    optimizer = Optimizer(small, tiny.mesh(1, 2, 2), own(function))
    state = stepped(optimizer, small, [1])
    run = storage.path(tmp_path)
    with Saver(run, config.Checkpointing(), lambda _: False, lambda: None, optimizer.label) as saver:
        saver.save(LearnerState(state), Progress(1))
    saved = checkpoints.find(run)
    assert saved._is_intact() and saved.has("optimizer") == (function is unusual)
    trained, kept = saved.trained("", optimizer)
    resumed = Trainable(Transformer(small, trained), kept)
    chex.assert_trees_all_equal(*(stepped(optimizer, small, [2], one) for one in (state, resumed)), strict=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, bool])
def test_a_checksum_sees_a_narrow_value_move(dtype):
    sums = checksums.of_item("optimizer", list(np.eye(2).astype(dtype)))
    assert sums["0"] != sums["1"]


def test_a_state_is_sharded_as_its_own_weight_though_another_has_that_shape():
    optimizer = Optimizer(ARCH, tiny.mesh(1, 2, 2), update_rules.of(MUON))
    momentum = optax.tree.get(optimizer.abstract_state, "trace")
    assert momentum["q"].shape == momentum["out"].shape and momentum["q"].sharding != momentum["out"].sharding
    assert all(momentum[name].sharding == optimizer.abstract_weights[name].sharding for name in ("q", "out"))


def test_the_plan_counts_the_real_state(settings):
    def planned(rule):
        layout = Layout(settings("ppo"), ARCH, hardware.present(jax.devices()[:1]), rule=rule)
        resident = layout.memory.resident()
        return resident["optimizer"], resident["critic"], layout.checkpoint_bytes

    matrices = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 64)
    policy = weights.count(ARCH)
    critic = policy - 24 * 32 + 32
    assert planned(own(optax.sgd)) == (0, 4 * critic, 4 * (policy + critic))
    assert planned(update_rules.of(MUON))[:2] == (8 * policy - 4 * matrices, 12 * critic - 4 * matrices)
    assert planned(own(functools.partial(optax.lion, mu_dtype=jnp.bfloat16)))[0] == 2 * policy


def test_an_own_optimizer_gets_what_it_asks_for_unless_a_partial_has_bound_it():
    def asking(rate, weight_decay, adam_beta2, other=3):
        seen.append((rate, weight_decay, adam_beta2, other))
        return optax.sgd(rate)

    seen = []
    own(asking, weight_decay=0.2, adam_beta2=0.9).transform(ARCH, 0.5)
    own(functools.partial(asking, weight_decay=0.7)).transform(ARCH, 0.5)
    assert seen == [(0.5, 0.2, 0.9, 3), (0.5, 0.7, 0.999, 3)]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(rate:", "SyntaxError"),
        ("f = optax.sgd(0.1)", "defines no function f"),
        ("def f(): pass", "takes the learning rate first"),
        ("def f(rate, beta): pass", "missing a required argument: 'beta'"),
        ("def f(rate): return optax.sgd", "must return an optax transformation"),
        ("def f(rate): return optax.adamm(rate)", "own.py, line 2: AttributeError"),
        ("def f(rate): return optax.sgd(float(rate))", "own.py, line 2: ConcretizationTypeError"),
        ("def f(rate): return optax.partition({'a': optax.sgd(rate)}, {'q': 'a'})", "own.py: ValueError"),
        ("def f(rate): return optax.lbfgs(rate)", "own.py: TypeError"),
        ("def f(rate): return optax.adam(1e-6)", "does not use the learning rate"),
        ("def f(rate): return optax.inject_hyperparams(optax.sgd)(rate)", "keeps the learning rate in its state"),
        ("def f(rate): return optax.stateless_with_tree_map(lambda g, _: rate * g[0])", r"updates must be like the w"),
        (
            "def f(rate): return optax.GradientTransformation(lambda _: 0, lambda g, *_: (g, rate))",
            "float32.*not int32",
        ),
    ],
)
def test_a_mistake_in_an_own_optimizer_is_named(code, message, tmp_path):
    (tmp_path / "own.py").write_text(f"import optax\n{code}\n")
    with pytest.raises(UserError, match=message):
        update_rules.of(config.Train(optimizer=f"{tmp_path}/own.py:f")).check([LORA_CRITIC])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train__optimizer": "lion"}, "must be adamw, muon or file.py:function"),
        ({"train__optimizer": "absent.py:f"}, "there is no file absent.py"),
        ({"train__optimizer": "<python>:f"}, r"Trainer\(config, optimizer="),
        ({"train__adam_beta2": 1}, "below 1"),
        ({"train__schedule_floor": 0.1}, "no use unless train.schedule"),
    ],
)
def test_a_wrong_key_is_refused(settings, keys, message):
    with pytest.raises(UserError, match=message):
        update_rules.of(settings(**keys).train)


def test_optax_s_muon_is_refused_unless_it_is_told_the_matrices():
    for arch in (ARCH, dataclasses.replace(ARCH, lora_rank=4)):
        with pytest.raises(UserError, match=r"Use train\.optimizer=muon"):
            own(lambda rate: optax.chain(optax.clip(1), optax.contrib.muon(rate))).check([arch])

    def told(rate, kinds):
        axes = optax.contrib.MuonDimensionNumbers(2, 1)
        numbers = {name: axes if kind == "matrix" else None for name, kind in kinds.items()}
        return optax.contrib.muon(rate, muon_weight_dimension_numbers=numbers)

    own(told).check([ARCH])


def normalised(rate):
    return optax.chain(optax.stateless_with_tree_map(lambda g, _: g / optax.tree.norm(g)), optax.sgd(rate))


def inverse_norm(rate):
    """Only its state can fail, and that starts with an infinity which stays."""

    def update(grads, state, _):
        return grads, jnp.array([jnp.inf, 1 / optax.tree.norm(grads)])

    return optax.chain(optax.GradientTransformation(lambda _: jnp.array([jnp.inf, 0]), update), optax.sgd(rate))


@pytest.mark.parametrize("function", [normalised, inverse_norm])
def test_an_own_step_that_is_not_finite_changes_nothing(function):
    optimizer = Optimizer(ARCH, tiny.mesh(1, 2, 2), own(function))
    state = stepped(optimizer, ARCH, [1])
    before = jax.tree.map(np.array, state)
    assert (before.model.weights["q"] != drawn(ARCH, 0)["q"]).any()
    state, norm, taken = optimizer.apply(state, placed(optimizer, jax.tree.map(np.zeros_like, drawn(ARCH, 1))), RATE)
    assert norm == 0 and not taken
    chex.assert_trees_all_equal(state, before)


def test_such_steps_are_reported_with_the_optimizer_s_name_and_three_stop_the_run(settings, caplog):
    run = settings(reward="never", train__minibatch_prompts=2)
    with Trainer(run, optimizer=normalised, devices=jax.devices()[:1]) as trainer:
        row = trainer.step()
        assert (row["skipped_updates"], row["grad_norm"]) == (2, 0) and "<python>:normalised" in caplog.text
        with pytest.raises(UserError, match="<python>:normalised were not finite in 3 updates in a row"):
            trainer.step()


def test_a_key_without_effect_is_refused():
    lora = dataclasses.replace(ARCH, lora_rank=4)
    update_rules.of(MUON).check([lora, LORA_CRITIC])
    own(optax.sgd, weight_decay=0.0).check([ARCH])
    for rule, key in (
        (update_rules.of(MUON), "adam_beta1"),
        (own(optax.sgd, weight_decay=0.1), "weight_decay"),
        (own(optax.lion, weight_decay=0.1, adam_eps=1e-6), "adam_eps"),
    ):
        with pytest.raises(UserError, match=f"train.{key} is .*, but would have no effect"):
            rule.check([lora])
