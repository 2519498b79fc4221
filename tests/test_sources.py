import json

import needs
import pyarrow
import pyarrow.parquet
import pytest

from ripo_jax.errors import UserError
from ripo_jax.tasks import sources

ROWS = [{"prompt": "π + 1?", "answer": "007", "level": 3}, {"prompt": "half?", "answer": "1/2", "level": 1}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sources.load(str(path), **options)


def pairs(source):
    return [(problem.prompt, problem.answer) for problem in source.problems]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.replace("prompt", "Question").replace("answer", "Answer ").rstrip()),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    source = read(tmp_path / name, content)
    assert pairs(source) == [("π + 1?", "007"), ("half?", "1/2")]
    assert source.problems[0].extra == {"level": 3}


def test_verl_parquet_with_repeats_and_an_empty_answer(tmp_path):
    golds = [("a", 142.0), ("b", 1e-7), ("a", 142.0), ("c", None), ("d", 100.0)]
    rows = [{"prompt": [{"role": "user", "content": p}], "reward_model": {"ground_truth": gold}} for p, gold in golds]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    source = sources.load(str(tmp_path / "a.parquet"))
    assert pairs(source) == [("a", "142"), ("b", "0.0000001"), ("d", "100")]
    assert (source.duplicates, source.unanswered) == (1, 1)


def test_an_instruction_is_added_once(tmp_path):
    source = read(tmp_path / "a.jsonl", LINES.replace("half?", "half? Box it."), instruction="Box it.")
    assert [problem.prompt for problem in source.problems] == ["π + 1? Box it.", "half? Box it."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "x",\n', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": "x"}', "line 3: no column named .*answer"),
        ("a.jsonl", '{"prompt": null, "answer": 1}', "line 1: the prompt must be text"),
        ("a.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "x\\ud83d", "answer": 1}', "line 1: the prompt has half"),
        ("a.jsonl", "", "has no problems"),
        ("a.parquet", LINES, "Could not read"),
        ("a.xlsx", LINES, "cannot read .xlsx"),
    ],
)
def test_a_bad_file_is_explained(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_a_worked_solution_in_gsm8k_s_style_gives_its_final_answer(tmp_path):
    row = {"question": "How many?", "answer": "It is 2 * 600.\n#### 1,200"}
    assert pairs(read(tmp_path / "a.jsonl", json.dumps(row))) == [("How many?", "1200")]


def test_arithmetic_is_right():
    problems = sources.load("arithmetic").problems
    assert len(problems) == 90 * 90
    for problem in problems:
        _, a, _, b = problem.prompt.split(".")[0].split()
        assert (problem.answer, problem.answer_format) == (str(int(a) + int(b)), "last_number")


def test_the_dapo_sample():
    path = needs.shared("data/math/train/dapo_math_17k_sample.parquet")
    rows = pyarrow.parquet.read_table(path).to_pylist()
    expected = {(row["prompt"][0]["content"], row["reward_model"]["ground_truth"]) for row in rows}
    source = sources.load(str(path))
    assert set(pairs(source)) == expected and source.duplicates == 2000 - len(expected)
