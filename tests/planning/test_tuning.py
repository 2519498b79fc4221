"""The choice among attention kernels, with made-up trials and a made-up clock."""

import dataclasses
import json
import logging
import math
import re

import jax
import lowering
import pytest
import tiny

from benchmarks.accelerator import QWEN3_1_7B
from ripo_jax import config_files
from ripo_jax.cluster import hardware, hosts
from ripo_jax.core.errors import UserError
from ripo_jax.models import backends, fastest, trials
from ripo_jax.planning import tuning
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.training import facts
from ripo_jax.training.trainer import Trainer


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ripo_jax/kernels"


class MadeUp:
    """For each kernel's name: its error, and then the seconds and tokens of each way to use it."""

    def __init__(self, shapes="", **kernels):
        self.shapes = shapes
        self.kernels = kernels
        self.now = 0.0

    def __repr__(self):
        return self.shapes

    def errors(self, backend):
        return [0.0, self.kernels[backend.name][0]]

    def ways(self, backend):
        def way(seconds, tokens):
            compiling = [1000 / len(backend.name)]

            def run():
                if seconds is None:
                    raise RuntimeError("RESOURCE_EXHAUSTED: out of vector memory\nand a long report")
                self.now += seconds + (compiling.pop() if compiling else 0)

            return trials.Work(run, tokens)

        return [way(*one) for one in self.kernels[backend.name][1:]]

    def choice(self, device="a chip"):
        candidates = [backends.Backend(name, "") for name in self.kernels]
        return fastest.choose(candidates, self, device, clock=lambda: self.now).name


def taking(seconds, error=0.0):
    return error, (seconds, 1)


def test_the_fastest_of_those_that_compile_and_are_right_is_chosen(stored, caplog):
    caplog.set_level(logging.INFO, "ripo_jax")
    trial = MadeUp(slowest=taking(9), wrong=taking(1, 0.02), nan=taking(1, math.nan), big=taking(None), ok=taking(5))
    assert trial.choice() == "ok"
    (file,) = stored.iterdir()
    assert json.loads(file.read_text())["seconds_per_token"] == pytest.approx({"slowest": 9, "ok": 5})
    assert "Leaving out wrong, which differs from plain attention by 2.0e-02." in caplog.messages
    assert "Leaving out big: RESOURCE_EXHAUSTED: out of vector memory" in caplog.messages


@pytest.mark.parametrize(
    ("other", "expected"),
    [(taking(9.9), "usual"), ((0, (12, 1), (15, 1.8)), "other"), ((0, (12, 1), (19, 1.8)), "usual")],
    ids=["a tie", "several tokens a pass", "too slow even so"],
)
def test_kernels_are_compared_by_the_token(other, expected):
    assert MadeUp(usual=taking(10), other=other).choice() == expected


def test_a_choice_is_kept_for_its_device_and_shapes(stored):
    assert MadeUp(a=taking(2), b=taking(1)).choice() == "b"
    turned = {"a": taking(1), "b": taking(2)}
    assert MadeUp(**turned).choice() == "b"
    assert MadeUp(**turned).choice("another chip") == MadeUp("other shapes", **turned).choice() == "a"
    for file in stored.iterdir():
        file.write_text('{"choi')
    assert MadeUp(**turned).choice() == "a"


def test_xla_serves_if_no_kernel_does_and_the_next_run_tries_again():
    assert MadeUp(a=taking(None), b=taking(1, 1.0)).choice() == "xla"
    assert MadeUp(a=taking(1), b=taking(2)).choice() == "a"


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(stored, caplog):
    stored.parent.write_text("a file")
    assert MadeUp(a=taking(2), b=taking(1)).choice() == "b"
    assert "will try the kernels again" in caplog.text


def test_a_kernel_is_as_slow_as_on_its_slowest_host(monkeypatch):
    other_host = iter(["", math.inf, 7.0, 1.0, None])  # nothing stored, its three times, and nothing written
    monkeypatch.setattr(hosts, "gather", lambda work: [work(), next(other_host)])
    assert MadeUp(a=taking(1), b=taking(2), c=taking(3)).choice() == "c"


def planned(devices="v6e:2x2", **keys):
    config = config_files.load("ripo_qwen", {key.replace("__", "."): value for key, value in keys.items()})
    return Layout(config, architecture(config, QWEN3_1_7B), hardware.named(devices))


def record_of(layout):
    return json.loads(json.dumps(facts.of_layout(layout) | {"config": dataclasses.asdict(layout.config)}))


def tuned(monkeypatch, layout, fastest_is, record=None):
    monkeypatch.setattr(fastest, "choose", lambda candidates, *_: candidates[fastest_is])
    return tuning.tuned(layout, jax.devices(), record or {})


def test_a_run_gets_the_chosen_kernels_with_the_planned_sizes(monkeypatch):
    plan = planned()
    layout = tuned(monkeypatch, plan, -1)
    labels = {"train": "splash block=2048 fused=True", "rollout": "ragged pages=16 queries=32"}
    sizes = record_of(plan)["sizes"]
    sampler = sizes["sampler"] | {"proposals": [0, 3, 7]}
    assert record_of(layout)["sizes"] == sizes | {"attention": labels, "sampler": sampler}
    assert layout.peaks() == plan.peaks()
    assert [layout.compute.attention.label, layout.decoding.label] == [*labels.values()]


def test_a_resumed_run_keeps_its_kernels_on_the_same_kind_of_chip(monkeypatch):
    first = tuned(monkeypatch, planned(), 2)
    assert tuned(monkeypatch, planned("v6e:4x4"), 0, record_of(first)).kernels == first.kernels
    assert tuned(monkeypatch, planned("v5p:2x2x1"), 0, record_of(first)).kernels == planned().kernels
    named = planned(train__attention="xla", rollout__attention="paged")
    assert tuned(monkeypatch, planned(), 2, record_of(named)).kernels == first.kernels


def test_a_run_tunes_anew_if_its_kernels_were_not_tuned_for_this(monkeypatch):
    fresh = tuned(monkeypatch, planned(), 1).kernels
    released, fallen_back = record_of(planned()), record_of(planned())
    del released["sizes"]["chip"], released["config"]["rollout"]["speculate"]
    fallen_back["sizes"]["attention"] = {"train": "xla", "rollout": "xla"}
    for record in (released, fallen_back):
        assert tuned(monkeypatch, planned(), 1, record).kernels == fresh
    assert tuned(monkeypatch, planned(), 1, record_of(planned(rollout__speculate=0))).decoding == fresh["rollout"]
    fused = record_of(tuned(monkeypatch, planned(), -1))
    monkeypatch.setattr(Layout, "spare_bytes", lambda *_: 0)
    assert tuned(monkeypatch, planned(), 1, fused).kernels["train"] == fresh["train"]


def test_a_fixed_number_of_proposals_gets_a_kernel_that_checks_them_in_one_read(monkeypatch):
    assert tuned(monkeypatch, planned(rollout__speculate=3), 0).decoding == backends.TPU_RAGGED
    assert tuned(monkeypatch, planned("h100:8", rollout__speculate=3), -1).decoding == backends.HOPPER_PAGED
    with pytest.raises(UserError, match="rollout.attention=paged this model can take at most 0 proposals"):
        planned(rollout__speculate=3, rollout__attention="paged")


def test_nothing_is_tried_for_a_named_kernel_or_where_there_is_no_choice(monkeypatch):
    for layout in (planned(train__attention="splash", rollout__attention="ragged"), planned("a100:8")):
        assert tuned(monkeypatch, layout, -1) is layout


def test_a_sampler_outside_training_tries_its_kernels_too(monkeypatch):
    layout = planned("h100:8")
    monkeypatch.setattr(fastest, "choose", lambda candidates, *_: candidates[-1])
    rest = (layout.arch, layout.sizes, jax.devices())
    chosen = tuning.decoding(layout.decoding, layout.config.rollout, *rest)
    assert (chosen.module, chosen.most_queries(2)) == ("hopper_paged", 1)
    named = dataclasses.replace(layout.config.rollout, attention="mosaic")
    assert tuning.decoding(layout.decoding, named, *rest) == backends.HOPPER_PAGED


def test_a_fused_backward_pass_is_tried_only_if_its_gradients_fit(monkeypatch):
    """With blocks of 2,048, a row of 16,384 tokens has 8 gradients of 16 heads of 128."""
    for spare, fused in [(8 * 16_384 * 16 * 128 * 2, True), (8 * 16_384 * 16 * 128 * 2 - 1, False)]:
        monkeypatch.setattr(Layout, "spare_bytes", lambda *_, spare=spare: spare)
        assert tuned(monkeypatch, planned(), -1).kernels["train"] == backends.SPLASH.using(block=2048, fused=fused)


@pytest.mark.parametrize(
    ("section", "backend"),
    [
        pytest.param(section, backend, id=backend.label, marks=[] if backend is last else pytest.mark.slow)
        for section, usual in (("train", backends.SPLASH), ("rollout", backends.TPU_PAGED))
        for *others, last in [backends.candidates(usual)]
        for backend in (*others, last)
    ],
)
def test_each_candidate_s_trial_lowers_for_a_tpu(section, backend, monkeypatch):
    """The ways are traced whole, so no array is made."""
    trial = tuning._trial(planned(), section)
    results = []
    monkeypatch.setattr(jax, "block_until_ready", lambda x: results.append(x) or x)

    def every_way():
        for work in trial.ways(backend):
            work.run()
        return results

    text = lowering.lowered(every_way, (), "v6e:2x2")
    training = 2 * (2 if ("fused", True) in backend.settings else 3)  # at two lengths
    assert len(re.findall("custom_call @tpu_custom_call", text)) == (
        training if section == "train" else 3 if backend.interleaved else 1
    )


def test_the_trial_of_decoding_runs_and_credits_proposals_only_where_one_read_serves_them():
    passes = (trials.Pass(1, 1), trials.Pass(4, 1.8))
    trial = trials.PagedTrial(heads=2, kv_heads=1, size=8, rows=3, page_size=4, table_width=4, passes=passes)
    plain, proposing = trial.ways(backends.XLA)
    for _ in range(2):  # the cache is donated
        proposing.run()
    assert proposing.tokens / plain.tokens == pytest.approx(1.8)
    assert len(trial.ways(backends.TPU_PAGED)) == 1


@pytest.mark.slow
def test_a_trainer_tries_kernels_once_and_resumes_with_its_choice(model_dir, tmp_path, stored, monkeypatch):
    class Rough(backends.Backend):
        def kernel(self, name):
            return lambda *inputs: 1.05 * backends.XLA.kernel(name)(*inputs)

    right = dataclasses.replace(backends.XLA, name="right")
    monkeypatch.setattr(backends, "candidates", lambda usual: [Rough("rough", "xla"), right])
    config = tiny.run_config(model_dir, tmp_path, steps=1)
    with Trainer(config, workdir=tmp_path / "run") as trainer:
        trainer.run()
    for file in stored.iterdir():
        assert list(json.loads(file.read_text())["seconds_per_token"]) == ["right"]
    monkeypatch.delattr(fastest, "choose")
    with Trainer(config, workdir=tmp_path / "run") as trainer:
        assert trainer.layout.kernels == {"train": right, "rollout": right}
        assert trainer.model.decoding == right
