import collections
import itertools
import json
import re

import needs
import pyarrow
import pyarrow.parquet
import pytest

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import MAX_ROW, Problem
from ripo_jax.rewards import maths
from ripo_jax.tasks import files, formats, overlap, sources

ROWS = [{"prompt": "π + 1?", "answer": "007", "level": 3}, {"prompt": "half?", "answer": "1/2", "level": 1}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
DAPO = "data/math/train/dapo_math_17k_sample.parquet"
TABLE = "prompt,answer,level\nπ + 1?,007,3\nhalf?,1/2,1\n"


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sources.load(str(path), sources.RowFormat(**options))


def pairs(source):
    return [(problem.prompt, problem.answer) for problem in source.problems]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.replace("prompt", "Question").replace("answer", "Answer ").rstrip()),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.json", LINES),
        ("a.csv", TABLE),
        ("a.csv", "\ufeff\r\n" + TABLE.replace("\n", "\r\n,,\r\n\r\n")),
        ("a.csv", TABLE.replace(",", ";").replace("prompt;answer", '"PROMPT"; Final Answer')),
        ("a.csv", "sep=;\n" + TABLE.replace(",", ";").replace("\n", ";\n")),
        ("a.csv", ",prompt,answer,level\n0,π + 1?,007,3\n1,half?,1/2,1"),
        ("a.csv", "Week 3: questions, answers; and more\n\nBy me,,\n" + TABLE),
        ("a.csv", "Question;;\n" + TABLE.replace(",", ";")),
        ("a.tsv", TABLE.replace(",", "\t")),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    source = read(tmp_path / name, content)
    assert pairs(source) == [("π + 1?", "007"), ("half?", "1/2")]
    assert source.problems[0].extra == {"level": 3 if "json" in name.lower() else "3"}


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
        ("a.jsonl", LINES + "[" * 10**5, "line 3: JSON nested too deeply"),
        ("a.jsonl", '{"prompt": "x", "answer": {"value": 1}}', "line 1: the answer in answer must be text"),
        ("a.jsonl", '{"prompt": "x", "answer": 1, "answer_format": "box"}', "line 1: answer_format must be boxed or"),
        ("a.json", '[\n{"prompt": "x"\n"answer": 1}]', "a.json, line 3: not valid JSON"),
        ("a.csv", TABLE + '"two\nlines",1,1\nadd 1, 2,3,1\n', "a.csv, line 6: the row has 4 cells, the header 3"),
        ("a.csv", TABLE + '"open,1,1\nnext,2,2\n', "a.csv, line 4: not valid CSV"),
        ("a.csv", "prompt,answer,Answer\nx,1,2", "line 1: two columns are named answer"),
        ("a.csv", "prompt,answer\n\"[{'role': 'user', 'content': 'x'}]\",1", "line 2: .*messages written out as text"),
        ("a.xlsx", LINES, "cannot read .xlsx"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_explained(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_a_worked_solution_in_gsm8k_s_style_gives_its_final_answer(tmp_path):
    row = {"question": "How many?", "answer": "It is 2 * 600.\n#### 1,200"}
    assert pairs(read(tmp_path / "a.jsonl", json.dumps(row))) == [("How many?", "1200")]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_a_row_past_the_limit_is_refused(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"

    def load(size):
        row = {"prompt": "q", "answer": "1", "notes": "x" * size}
        if suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        elif suffix == ".csv":
            path.write_text(f"{','.join(row)}\n{','.join(row.values())}")
        else:
            path.write_text(json.dumps([row] if suffix == ".json" else row))
        return sources.load(str(path))

    assert len(load(MAX_ROW - 50).problems[0].extra["notes"]) == MAX_ROW - 50
    with pytest.raises(UserError, match=r"(line|row) \d: the row has more than 4,000,000 characters"):
        load(MAX_ROW + 1)


@pytest.mark.parametrize(
    ("row", "options", "answer"),
    [
        (
            {"prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}], "solution": "$2$"},
            {},
            "$2$",
        ),
        ({"problem": "q", "solution": r"Halve it: $\boxed{\frac{1}{2}}$."}, {}, r"\frac{1}{2}"),
        ({"problem": "q", "solution": "long", "answer": [0.5, "1/2\n", ""]}, {}, ["0.5", "1/2"]),
        ({"Task": "q", "answer": 1, "info": {"key": 2}}, {"prompt_column": "task", "answer_column": "info.key"}, "2"),
        ({"question": "q", "answer": 0}, {"prompt_column": "task,question"}, "0"),
    ],
)
def test_columns(row, options, answer, tmp_path):
    assert pairs(read(tmp_path / "a.jsonl", json.dumps(row), **options)) == [("q", answer)]


def test_a_misspelt_column_is_not_replaced_by_a_usual_one(tmp_path):
    with pytest.raises(UserError, match="line 1: no column named levl. It has: prompt, answer, level"):
        read(tmp_path / "a.jsonl", LINES, answer_column="levl")


def test_copies_are_merged_across_batches_and_a_broken_row_keeps_its_number(tmp_path):
    rows = [{"prompt": f"q{i % 700}", "answer": str(i % 700 or ""), "id": i} for i in range(2100)]  # a batch has 2048
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=1500)
    source = sources.load(str(path))
    assert pairs(source) == [(f"q{i}", str(i)) for i in range(1, 700)]
    assert (source.rows, source.duplicates, source.unanswered) == (2100, 699 * 2, 3)
    for_own_reward = sources.load(str(path), sources.RowFormat(task="own.py:reward"))
    assert len(for_own_reward.problems) == 2100  # it may read `id`
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*rows, {"answer": "1"}]), path)
    with pytest.raises(UserError, match="a.parquet, row 2101: the prompt must be text"):
        sources.load(str(path))


def lists_of(items):
    """Every list of up to two of them."""
    return [list(chosen) for size in range(3) for chosen in itertools.product(items, repeat=size)]


def test_parquet_merges_exactly_the_rows_that_python_finds_equal(tmp_path):
    texts = [None, "", "a", "aa"]
    objects = [None, *({"x": x, "y": y} for x in texts for y in lists_of(texts))]
    rows = [{"a": a, "b": b, "c": None, "d": d} for a, b, d in itertools.product(texts, texts, (False, True))]
    rows += [{"a": "", "b": "", "c": nested, "d": True} for nested in lists_of(objects)]
    rows += rows[::7]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    merged = files.read(str(tmp_path / "a.parquet"), lambda names: names)
    assert [(repr(row.value), row.copies) for row in merged] == list(collections.Counter(map(repr, rows)).items())


@pytest.fixture(scope="module")
def arithmetic():
    return {name: sources.load(name).problems for name in ("arithmetic", "arithmetic_test")}


@pytest.fixture(scope="module")
def dapo():
    return sources.load(str(needs.shared(DAPO)))


def test_arithmetic_is_right_and_its_test_is_held_out_in_both_orders(arithmetic):
    def sums(name):
        for problem in arithmetic[name]:
            a, b = map(int, problem.prompt.split(".")[0].split()[1::2])
            assert (problem.answer, problem.answer_format) == (str(a + b), "last_number")
            yield a, b

    test = set(sums("arithmetic_test"))
    everything = {(a, b) for a in range(10, 100) for b in range(10, 100)}
    assert len(test) == 100 and set(sums("arithmetic")) == everything - test - {(b, a) for a, b in test}


def problems(*texts, answer_format="boxed"):
    return [Problem([{"role": "user", "content": text}], "1", answer_format) for text in texts]


def test_overlap_sees_through_instructions_and_white_space(arithmetic):
    ours = problems(*(f"Be brief. {q} Reply in words." for q in ("Find $x+1$.", "Find $x+2$.", "Is \\[y\\]")))
    theirs = problems(*(f"Task:\n{q}\n\nBox it!" for q in ("Is\n$$y$$", "Find  $x + 2$.", "Find $x+11$.")))
    assert overlap.shared(ours, theirs) == [1, 2]
    assert overlap.shared(problems(f"Find $x+2$. {sources.BOX_INSTRUCTION}"), theirs) == [0]
    assert overlap.shared(arithmetic["arithmetic_test"], arithmetic["arithmetic"]) == []


def test_overlap_sees_through_dapo_s_wrapper(dapo):
    bare = dapo.problems[7].prompt.partition("\n\n")[2].rpartition("\n\n")[0]
    assert overlap.shared(problems("Other.", f"{bare} {sources.BOX_INSTRUCTION}"), dapo.problems) == [1]


@pytest.mark.parametrize(
    ("request_", "graded", "system_prompt", "warning"),
    [
        (sources.BOX_INSTRUCTION, "boxed", "default", None),
        (sources.BOX_INSTRUCTION, "answer_line", "default", "ask for the answer format boxed, but answer_line"),
        ('Put it on its own line after "Answer:".', "answer_line", "default", None),
        ('Put it on its own line after "Answer:".', "boxed", "default", "answer_line, but boxed"),
        ("Reply with only the number.", "boxed", "", "last_number, but boxed"),
        ("", "boxed", "default", "ask for no answer format"),
        ("", "boxed", sources.BOX_INSTRUCTION, None),
        ("", "last_number", "default", None),
    ],
)
def test_a_prompt_that_asks_for_another_format(request_, graded, system_prompt, warning):
    found = formats.mismatch("a", problems(f"1 + 1? {request_}", answer_format=graded), system_prompt)
    assert warning in found if warning else found is None


@pytest.mark.parametrize(
    ("file", "rows", "unanswered"),  # from the data's README
    [
        ("gsm8k/train.jsonl", 7473, 0),
        ("gsm8k/test.jsonl", 1319, 0),
        ("eval/aime.parquet", 30, 0),
        ("eval/aime25.parquet", 30, 0),
        ("eval/amc.parquet", 83, 0),
        ("eval/math.parquet", 500, 0),
        ("eval/minerva.parquet", 272, 0),
        ("eval/olympiad_bench.parquet", 675, 0),
        ("eval/amc23_40.parquet", 40, 0),
        ("matharena/hmmt_feb_2025.parquet", 30, 0),
        ("matharena/brumo_2025.parquet", 30, 0),
        ("matharena/cmimc_2025.parquet", 40, 0),
        ("train/deepscaler_sample.parquet", 1209, 1),
        ("train/deepscaler_sample.json", 1000, None),
    ],
)
def test_real_files_load_and_the_golds_of_benchmarks_are_accepted_when_boxed(file, rows, unanswered):
    source = sources.load(str(needs.shared(f"data/math/{file}")))
    assert source.rows == rows and unanswered in (None, source.unanswered)
    for problem in source.problems if "train" not in file else []:
        for gold in [problem.answer] if isinstance(problem.answer, str) else problem.answer:
            bare = re.sub(r"(?<!\\)\$", "", gold)
            assert maths.grade(f"So $\\boxed{{{bare}}}$.", problem) == 1, gold


def test_the_dapo_sample(dapo):
    rows = pyarrow.parquet.read_table(needs.shared(DAPO)).to_pylist()
    expected = {(row["prompt"][0]["content"], row["reward_model"]["ground_truth"]) for row in rows}
    assert set(pairs(dapo)) == expected and dapo.duplicates == 2000 - len(expected)
