"""Objectives that are passed as values: their section of the config, and their use as static arguments."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ripo_jax import objectives
from ripo_jax.core.errors import UserError
from ripo_jax.objectives import own, registry, slots
from ripo_jax.objectives.bounds import FixedBounds
from ripo_jax.objectives.clipped import Clipped

LOGP = -np.ones((1, 2, 3), np.float32)
BATCH = objectives.Batch(old_logp=LOGP, mask=np.ones((1, 2, 3), bool), rewards=np.array([[0.0, 1.0]]))
SHARED = {"micro_groups": None, "tis_cap": None, "dynamic_sampling": False}


def defined(cell):
    notebook = {"__name__": "__main__"}
    exec(compile(cell, "<cell-4>", "exec"), notebook)
    return notebook


def test_a_function_gives_its_parameters_to_the_section():
    def weighted(logp, batch, table, weight=1.0):
        return weight * (table * logp).sum()

    weighted.needs_reference = True
    section, objective = registry.section_of(functools.partial(weighted, table=jnp.arange(3), weight=2.0))
    assert section == {"name": "<python>:weighted", **SHARED, "weight": 2.0}
    assert objective(LOGP, BATCH)[0] == -12
    assert objective.needs_reference and not objective.separable
    assert registry.section_of(objective) == (section, objective)


def test_a_file_keeps_its_name_and_is_new_at_each_load(tmp_path):
    (tmp_path / "own.py").write_text("def loss(logp, batch, weight=1.0):\n    return weight * logp.sum()")
    name = f"{tmp_path}/own.py:loss"
    section, objective = registry.section_of(objectives.make(name, weight=3))
    assert section == {"name": name, **SHARED, "weight": 3.0}
    assert len({objective, objectives.make(**section)}) == 2


@pytest.mark.parametrize("wrapper", ["", "jax.jit", "jax.checkpoint"])
def test_the_version_follows_a_captured_array_through_a_wrapper(wrapper):
    def version(scale):
        cell = f"import jax\nS = jax.numpy.array({scale})\nf = {wrapper}(lambda logp, batch: (S * logp).sum())"
        return own.version_of(own.from_function(defined(cell)["f"]))

    assert version(1.0) == version(1.0) != version(2.0)


def test_a_function_that_is_passed_again_is_compiled_with_its_new_globals():
    notebook = defined("SCALE = 1\ndef f(logp, batch):\n    return SCALE * logp.sum()")
    loss = jax.jit(lambda objective: objective(LOGP, BATCH)[0], static_argnums=0)
    assert loss(own.from_function(notebook["f"])) == -6
    notebook["SCALE"] = 2
    assert loss(own.from_function(notebook["f"])) == -12


@pytest.mark.parametrize("given", ["Loss()", "Loss().__call__", "functools.partial(Loss())"])
def test_a_fault_names_its_line(given):
    cell = "import functools\nclass Loss:\n    def __call__(self, logp, batch):\n        return batch.ref_logp.sum()\n"
    objective = own.from_function(defined(f"{cell}f = {given}")["f"])
    with pytest.raises(UserError, match="<cell-4>, line 4: AttributeError.*\n.*needs_reference = True"):
        objective(LOGP, BATCH)


def test_what_is_no_objective_is_refused():
    class Wider(FixedBounds): ...

    class Mine(Clipped): ...

    for given in ("ripo", None, {"name": "ripo"}, Clipped):
        with pytest.raises(UserError, match=r"recipe\(name, objective\)"):
            registry.section_of(given)
    for given in (Mine(), Clipped(bounds=Wider())):
        with pytest.raises(UserError, match="not built in"):
            registry.section_of(given)
    with pytest.raises(UserError, match=r"takes \(logp, batch\)"):
        registry.section_of(lambda logp: logp.sum())
    with pytest.raises(UserError, match="objective was passed to ripo_jax.Trainer"):
        objectives.make("<python>:f")


@pytest.mark.parametrize("name", objectives.NAMES)
@pytest.mark.parametrize("changed", [{}, {"tis_cap": 2.0, "micro_groups": 2}])
def test_a_built_in_objective_is_made_again_from_its_section(name, changed):
    made = objectives.make(name, **changed)
    for given in (made, dataclasses.replace(made)):  # the copy does not know its name
        section, objective = registry.section_of(given)
        assert section == {"name": name, **objectives.defaults(name), **changed}
        assert objective is given
        assert len({objectives.make(**section), made}) == 1


def test_the_name_is_the_one_asked_for_even_if_another_is_nearer():
    made = objectives.make("grpo", kl_coef=0.001, entropy_coef=0.001)
    assert made == objectives.make("grpo_er")
    assert registry.section_of(made)[0]["name"] == "grpo"
    assert registry.section_of(dataclasses.replace(made))[0]["name"] == "grpo_er"


def test_objectives_that_differ_in_a_name_a_part_or_a_number_are_unequal():
    assert len({objectives.make(name) for name in objectives.NAMES}) == len(objectives.NAMES)
    for name in ("grpo", "disco"):
        preset = objectives.make(name)
        for field, slot in slots.slots_of(type(preset)).items():
            kinds = {*slot.parts.values(), slot.otherwise} - {None}
            parts = [kind(*[0.5] * len(dataclasses.fields(kind))) for kind in kinds]  # only their classes differ
            for one, other in itertools.combinations(parts, 2):
                assert one != other, field
            assert len(set(parts)) == len(parts)
    for name in objectives.NAMES:
        for key, value in objectives.defaults(name).items():
            if type(value) is float and value:
                assert objectives.make(name, **{key: 0.99 * value}) != objectives.make(name), (name, key)
