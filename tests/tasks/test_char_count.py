"""The letter-counting task, and its recipe."""

import collections
import re

import pytest
import scipy.stats

from ripo_jax import config_files
from ripo_jax.rewards import maths
from ripo_jax.tasks import char_count, mixture, sources


def parsed(rows):
    for row in rows:
        letter, word = re.fullmatch(r"How often does (\w) occur in ([a-z](?:-[a-z])*)\?", row.value["prompt"]).groups()
        yield letter, word.split("-"), row.value


def test_a_tenth_of_ten_thousand_problems_is_held_out():
    train, test = ({row.value["prompt"] for row in rows} for rows in (char_count.train(), char_count.test()))
    assert (len(train), len(test), train & test) == (9000, 1000, set())
    assert len(sources.load("char_count_test").problems) == 1000


def test_each_demonstration_compares_every_letter_and_boxes_the_count():
    for letter, letters, row in parsed([*char_count.train(), *char_count.test()]):
        *lines, box = row["completion"].split("\n")
        assert [line.split() for line in lines] == [[x, "=" if x == letter else "!=", letter] for x in letters]
        assert box == f"\\boxed{{{letters.count(letter)}}}" and row["answer"] == letters.count(letter)


def test_lengths_and_counts_are_uniform_and_the_letter_is_anywhere():
    problems = list(parsed(char_count.test()))
    found = collections.Counter((len(letters), letters.count(letter)) for letter, letters, _ in problems)
    expected = {(length, count): 1000 / 16 / length for length in range(5, 21) for count in range(1, length + 1)}
    assert found.keys() <= expected.keys()
    assert scipy.stats.chisquare([found[cell] for cell in expected], list(expected.values())).pvalue > 0.01
    first, last = (sum(letters[i] == letter for letter, letters, _ in problems) for i in (0, -1))
    assert first == pytest.approx(last, abs=60)


@pytest.mark.parametrize(("objective", "steps", "updates"), [("sft", 106, 1), ("grpo", 141, 8)])
def test_the_recipe_takes_verls_steps_and_a_last_partial_one(objective, steps, updates):
    config = config_files.load(f"char_count:{objective}")
    assert mixture.steps_for(config.epochs, 9000, config.rollout.prompts) == steps
    assert config.rollout.prompts // config.train.minibatch_prompts == updates
    assert config_files.load(f"char_count_cpu:{objective}").epochs is None


def test_the_reward_takes_a_demonstration_and_not_one_that_miscounts():
    problems = sources.load("char_count_test").problems[:50]
    for problem, (_, _, row) in zip(problems, parsed(char_count.test()), strict=False):
        miscounted = row["completion"].replace(f"{{{row['answer']}}}", f"{{{row['answer'] + 1}}}")
        assert (maths.grade(row["completion"], problem), maths.grade(miscounted, problem)) == (1, 0)
