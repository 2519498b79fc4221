"""Rows that are passed in Python, against the same rows in a file."""

import collections
import copy
import datetime
import decimal
import enum
import fractions
import json
import pathlib
import types

import jax.numpy as jnp
import numpy as np
import pytest

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import MAX_ROW
from ripo_jax.tasks import sources

OWN = "own.py:reward"
ROWS = [{"prompt": "π + 1?", "answer": "007", "level": 3}, {"prompt": "half?", "answer": 0.5, "level": 1}]
CHOICES = [{"question": f"q{i}", "choices": ["x", "y", "z"], "answer": i} for i in range(3)]
TESTS = {"inputs": ["1"], "outputs": ["2"]}


class Table:
    """As a `datasets.Dataset` is: neither a Sequence nor an iterator."""

    column_names = ("prompt", "answer")

    def __init__(self, rows):
        self._rows = rows

    def __len__(self):
        return len(self._rows)

    def __iter__(self):
        return iter(self._rows)

    def to_dict(self):
        raise AssertionError


class Stream:
    """It is no iterator, but still gives its rows only once."""

    def __init__(self, rows):
        self._rows = iter(rows)

    def __iter__(self):
        return self._rows


class Level(enum.StrEnum):
    HARD = "hard"


def given(rows, **options):
    return sources.from_rows(f"{sources.GIVEN}train", rows, sources.RowFormat(**options))


def outcome(read):
    try:
        return repr(read())
    except UserError as error:
        return repr(error)


@pytest.mark.parametrize(
    ("rows", "options", "shown"),
    [
        ([*ROWS, ROWS[0], {"prompt": "none", "answer": None}], {"instruction": "Box it."}, "train, row 4"),
        ([{"prompt": "q", "answer": answer} for answer in (1e-7, 142.0, 7, 10**30)], {}, "'0.0000001'"),
        ([{"prompt": ({"role": "user", "content": "q"},), "answer": (1, "one")}], {}, "['1', 'one']"),
        ([{"prompt": "q", 1: {2.5: 0, None: 0, True: 0}, Level.HARD: Level.HARD}], {"task": OWN}, "'null': 0"),
        (CHOICES, {}, "answer='C'"),
        ([{"prompt": "q", "answer": "1,5"}], {}, "decimal comma"),
        ([{"prompt": "q", "answer": "\frac12"}], {}, "backslash must be doubled"),
        ([*ROWS, {"prompt": "q"}], {}, "train, row 3: no column named"),
        ([{"prompt": "q", "answer": ""}], {}, "<python>:train has no problems with an answer"),
        ([{"prompt": "q", "answer": TESTS}], {}, "WrongTask"),
        ([{"prompt": "q", "answer": TESTS}, ROWS[0] | {"ability": "math"}], {"task": "code"}, "skipped=1"),
        ([{"question": "Who?", "golden_answers": ["Ann"]}], {"task": "search"}, "Question: Who?"),
        ([{"prompt": "x" * MAX_ROW, "answer": 1}], {}, "train, row 1: the row has more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_give_what_their_file_gives(rows, options, shown, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = outcome(lambda: sources.load(str(file), sources.RowFormat(**options)))
    expected = expected.replace(f"{file}, line", "train, row").replace(str(file), "<python>:train")
    assert outcome(lambda: given(rows, **options)) == expected
    assert shown in expected


def one_dict_refilled(rows):
    shared = {}
    for row in rows:
        shared.update(row)
        yield shared


def read_only(rows):
    return [types.MappingProxyType(row) for row in rows]


@pytest.mark.parametrize("holder", [tuple, iter, collections.deque, Table, Stream, one_dict_refilled, read_only])
def test_whatever_holds_the_rows_and_though_choices_need_two_passes(holder):
    assert given(holder(CHOICES)) == given(CHOICES)


@pytest.mark.parametrize("holder", [list, iter])
def test_the_tests_of_a_program_may_have_long_integers(holder):
    rows = [{"prompt": "q", "answer": {"inputs": [[1]], "outputs": [10**5000], "fn_name": "f"}}]
    assert "0" * 5000 in given(holder(rows), task="code").problems[0].answer


def test_other_values_become_those_of_json():
    pairs = [
        (np.int64(3), 3),
        (np.float64(1e-7), 1e-7),
        (np.float32(0.1), 0.1),
        (np.True_, True),
        (np.str_("a"), "a"),
        (np.array([[0.1, np.nan]], np.float32), [[0.1, None]]),
        (np.array([{np.int8(1): np.arange(2)}]), [{"1": [0, 1]}]),
        (np.array(5), 5),
        (np.array(["2020-01-02", "NaT"], "datetime64[D]"), ["2020-01-02", None]),
        (jnp.asarray(np.arange(2)), [0, 1]),
        (float("nan"), None),
        (type("NAType", (), {})(), None),
        (range(2), [0, 1]),
        ("é".encode(), "é"),
        (decimal.Decimal("1E-7"), "0.0000001"),
        (fractions.Fraction(1, 3), "1/3"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (pathlib.PurePosixPath("a/b"), "a/b"),
    ]
    for value, expected in pairs:
        (problem,) = given([{"prompt": "q", "cell": value}], task=OWN).problems
        assert repr(problem.extra["cell"]) == repr(expected)


def test_numpy_s_answers_read_as_python_s_and_nan_is_no_answer():
    source = given([{"prompt": "q", "answer": answer} for answer in (np.float64(1e-7), np.int32(7), np.nan)])
    assert [problem.answer for problem in source.problems] == ["0.0000001", "7"]
    assert source.unanswered == 1


def test_rows_and_problems_share_nothing():
    rows = [{"prompt": [{"role": "user", "content": "q"}], "answer": ["1"], "info": {"tags": ["a"]}}]
    before = copy.deepcopy(rows)
    source = given(rows, instruction="Box it.")
    assert rows == before
    rows[0]["prompt"][0]["content"] = "other"
    rows[0]["answer"].append("2")
    rows[0]["info"]["tags"].clear()
    assert source == given(before, instruction="Box it.")


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"deep": [{"a", "b"}]}, "the column 'cell' has a set.*sorted"),
        (object(), "the column 'cell' has a value of type object.*\n.*leave the column out"),
        (np.array([len]), "the column 'cell' has a value of type builtin_function"),
        ({(1, 2): 3}, "the column 'cell' has a key of type tuple"),
        (b"\xff", "the column 'cell' has bytes that are not UTF-8"),
        (holding_itself(), "the column 'cell' is nested too deeply, or holds itself"),
        ([10**5000], "a number is too long"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_value_that_json_cannot_hold_is_refused(cell, message):
    with pytest.raises(UserError, match=f"^train, row 2: {message}"):
        given([ROWS[0], ROWS[1] | {"cell": cell}], task=OWN)


@pytest.mark.parametrize(
    ("rows", "fix"),
    [
        (types.SimpleNamespace(columns=[], to_dict=None), 'Pass its .to_dict("records")'),
        (types.SimpleNamespace(columns=[], to_dict=None, to_dicts=None), "Pass its .to_dicts()"),
        ({"prompt": ["a", "b"], "answer": np.arange(2)}, "a mapping of columns. Pass [dict(zip("),
        ({"test": Table(ROWS), "train": Table(ROWS)}, "splits (test, train). Pass one, as in data['train']"),
        ({"dev": ROWS}, "data['dev']"),
        (dict(enumerate(ROWS)), "Pass list(data.values())"),
        (ROWS[0], "a single row. Put it in a list"),
        ({}, "an empty mapping"),
        (["1 + 1?"], "train, row 1: a row must be a mapping"),
        ([("1 + 1?", 2)], "but is of type tuple"),
        ([], "train has no rows"),
        (iter([]), "can be read only once"),
        ("rows.jsonl", "as task.train"),
        (pathlib.Path("rows.jsonl"), "as task.train"),
        (one_dict_refilled, "but is of type function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_fix(rows, fix):
    with pytest.raises(UserError, match="^train") as caught:
        given(rows)
    assert fix in str(caught.value)


def test_rows_that_were_passed_cannot_be_loaded_by_name():
    with pytest.raises(UserError, match="passed to ripo_jax.Trainer.*\n.*again, or name a file"):
        sources.load("<python>:train")
