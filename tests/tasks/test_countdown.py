"""The generated task, and the model that is made for it."""

import itertools
import json
import operator
import random
import subprocess

import jax
import numpy as np
import pytest
import tiny

from ripo_jax import cli, config_files
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.rewards.countdown import grade
from ripo_jax.storage import hub
from ripo_jax.tasks import countdown, sources
from ripo_jax.training import loop
from study.rewards import partial_credit


def problem(prompt):
    return Problem([{"role": "user", "content": prompt}], prompt.split()[-1])


def problems(name):
    return sources.load(name, sources.RowFormat(task="countdown")).problems


def hand(prompt):
    return tuple(map(int, prompt.split()[:5]))


def solutions(numbers, target, steps):
    """Every play of exactly so many steps that ends at the target, by brute force."""
    for (i, a), (j, b) in itertools.permutations(enumerate(numbers), 2):
        for sign, operation in {"+": operator.add, "-": operator.sub, "*": operator.mul}.items():
            if 0 < (result := operation(a, b)) < 100:
                step = f"{a} {sign} {b} = {result}"
                rest = [n for k, n in enumerate(numbers) if k not in (i, j)]
                if steps > 1:
                    yield from (f"{step} , {more}" for more in solutions([*rest, result], target, steps - 1))
                elif result == target:
                    yield step


@pytest.mark.parametrize(
    ("response", "reward", "partial"),
    [
        ("3 * 7 = 21 , 21 + 4 = 25", 1, 1),
        ("3*7=21,4+21=25\n", 1, 1),
        ("3 + 4 = 7 , 7 + 7 = 14 , 14 + 9 = 23 , 23 + 2 = 25", 1, 1),  # the second 7 is the first step's
        ("3 * 7 = 21", 0, -1 / 3),
        ("3 * 7 = 21 , 21 + 4 = 25 , 25 + 2 = 27", 0, -1 / 3),
        ("3 * 9 = 25", 0, -2 / 3),
        ("5 * 5 = 25", 0, -2 / 3),
        ("4 * 4 = 16 , 16 + 9 = 25", 0, -2 / 3),
        ("4 * 7 = 28 , 28 - 4 = 24", 0, -2 / 3),
        ("3 + 4 = 7 , 7 * 4 = 28 , 28 - 3 = 25", 0, -2 / 3),
        ("25 + 2 = 27 , 27 - 2 = 25", 0, -2 / 3),  # the target is not a given number
        ("25", None, -1),
        ("", None, -1),
        ("3 * 7 = 21 , 21 + 4 = 25 ,", None, -1),
        ("3 * 7 = ２１ , 21 + 4 = 25", None, -1),
        pytest.param("9" * 10_000 + " + 2 = 25", None, -1, id="huge"),
    ],
)
def test_rewards(response, reward, partial):
    asked = problem("2 3 4 7 9 -> 25")
    assert grade(response, asked) == reward
    assert partial_credit(response, asked) == pytest.approx(partial)


@pytest.mark.parametrize("level", countdown.LEVELS)
def test_a_level_is_the_fewest_steps(level):
    for asked in problems(f"countdown_test_{level}")[:8]:
        numbers = hand(asked.prompt)
        target = int(asked.answer)
        assert target not in numbers and not any(any(solutions(numbers, target, n)) for n in range(1, level))
        assert grade(next(solutions(numbers, target, level)), asked) == 1


def test_training_tuning_and_testing_share_no_hand():
    rng = random.Random(0)
    shown = [countdown.demonstration(rng, steps) for steps in countdown.LEVELS for _ in range(500)]
    assert all(grade(answer, problem(prompt)) == 1 for prompt, answer in shown)
    splits = [problems("countdown"), problems("countdown_tune")]
    splits.append([asked for level in countdown.LEVELS for asked in problems(f"countdown_test_{level}")])
    assert list(map(len, splits)) == [2048, 256, 256]
    hands = [{hand(asked.prompt) for asked in split} for split in splits]
    hands[0] |= {hand(prompt) for prompt, _ in shown}
    assert not any(a & b for a, b in itertools.combinations(hands, 2))


def test_another_reward_names_the_fix():
    with pytest.raises(UserError, match="task.reward=countdown"):
        sources.load("countdown")


def test_grade_scores_a_file(tmp_path, capsys):
    rows = [{"prompt": "1 2 3 -> 6", "answer": 6, "response": text} for text in ("2 * 3 = 6", "3 + 3 = 6")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli.main(["grade", str(tmp_path / "rows.jsonl"), "--config=study"])
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]


def test_the_model_is_made_once_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    statuses = [1, 0]

    def call(command, **_):
        (command[-1] / f"status-{statuses[0]}").touch()
        return statuses.pop(0)

    monkeypatch.setattr(subprocess, "call", call)
    with pytest.raises(UserError, match="Could not make"):
        hub.ModelFiles("countdown_model")
    for files in [hub.ModelFiles("countdown_model") for _ in range(2)]:
        assert files.find("status-0") and not files.find("status-1") and files.location == "countdown_model"


@pytest.mark.slow
def test_a_brief_warm_start_learns_the_form_of_an_answer(tmp_path, monkeypatch):
    call = subprocess.call
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "call", lambda command, **how: call([*command, "200"], **how))  # steps
    tokenizer = Tokenizer(hub.ModelFiles("countdown_model"))
    numbers = " ".join(map(str, range(1, 100)))
    assert len(set(tokenizer.encode(numbers))) == 99 and tokenizer.decode(tokenizer.encode(numbers)) == numbers
    config = config_files.load("study", {"steps": "1", "eval.every": "0"})
    (row,) = loop.train(config, tmp_path / "run", devices=jax.devices()[:1])
    assert row["no_answer_share"] < 0.7 and row["entropy"] < np.log(tokenizer.size) / 2 and row["logp_gap"] < 1e-3


def test_a_user_s_folder_is_never_replaced_by_the_study_s_model_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "countdown_model")
    assert hub.ModelFiles("countdown_model").json("config.json") == tiny.CONFIG
