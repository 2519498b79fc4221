"""Sources of programming problems and of questions for search."""

import gzip
import json
import sys
import tracemalloc

import needs
import pyarrow
import pyarrow.parquet
import pytest

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import MAX_ROW
from ripo_jax.tasks import files, overlap, sources

STDIN = {"inputs": ["1 2\n"], "outputs": ["3\n"]}
CALL = {"inputs": [[1, 2.5]], "outputs": [[None]], "fn_name": "add"}


def turn(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def load(tmp_path):
    def load(task, *rows, name="a.jsonl", **options):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), tmp_path / name)
        else:
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sources.load(str(tmp_path / name), sources.RowFormat(task=task, **options))

    return load


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "tests"),
    [
        ({"prompt": "P", "answer": STDIN, "test": True}, STDIN),
        ({"Prompt": "P", "Answer": json.dumps(CALL, indent=1)}, CALL),
        ({"prompt": "P", "answer": "print(3)", "tests": STDIN | {"fn_name": None, "remote": False}}, STDIN),
        ({"prompt": turn("P"), "ability": "code", "reward_model": {"ground_truth": json.dumps(STDIN)}}, STDIN),
        ({"prompt": "<user>P", "question": "P", "input_output": json.dumps(CALL), "starter_code": None}, CALL),
        ({"problem": "P", "tests": [{"input": "1 2\n", "output": "3\n"}]}, STDIN),
        ({"description": "P", "test_list": [{"input": "1 2\n", "output": ["3\n"]}], "starter_code": ""}, STDIN),
        ({"problem": "P", "tests": {"functional": "check(f)"}}, {"asserts": ["check(f)"]}),
        ({"text": "P", "test_list": ["a", "b"], "test_setup_code": "c"}, {"asserts": ["a", "b"], "setup": "c"}),
        (
            {"prompt": "P", "answer": {"inputs": ["#### 1,000"], "outputs": ["\\boxed{1} "]}},
            {"inputs": ["#### 1,000"], "outputs": ["\\boxed{1} "]},
        ),
        (
            {
                "description": "P",
                "public_tests": {"input": ["a"], "output": ["b"]},
                "private_tests": {"input": [], "output": []},
                "generated_tests": {"input": ["c"], "output": ["d"]},
            },
            {"inputs": ["a", "c"], "outputs": ["b", "d"]},
        ),
    ],
)
def test_layouts_of_tests(row, tests, name, load):
    [problem] = load("code", row, name=name).problems
    assert json.loads(problem.answer) == tests and problem.prompt.startswith("P")
    assert "generated_tests" not in problem.extra


def test_humaneval_s_prompt_is_code_that_also_runs_first(load):
    [problem] = load(
        "code", {"prompt": "def f():\n    'Doc'\n", "entry_point": "f", "test": "def check(g): 0"}
    ).problems
    tests = {"asserts": ["def check(g): 0\ncheck(f)"], "prelude": "def f():\n    'Doc'\n", "entry_point": "f"}
    assert json.loads(problem.answer) == tests and problem.prompt.startswith("```python\ndef f():\n    'Doc'\n```")


def test_a_statement_gets_what_a_solver_needs_and_only_once(load):
    rows = [
        {"question": "A", "input_output": STDIN},
        {"question": "B", "input_output": CALL},
        {"question": "C", "input_output": CALL, "starter_code": "\ndef add(x, y):\n\t"},
        {"text": "D", "test_list": ["assert f(1)", "assert f(2)"]},
    ]
    problems = load("code", *rows).problems
    _, call, starter, asserts = prompts = [problem.prompt for problem in problems]
    assert ["standard input" in prompt for prompt in prompts] == [True, False, False, False]
    assert all("```python block" in prompt for prompt in prompts)
    assert "`add`" in call and "```python\ndef add(x, y):\n```" in starter and "`add`" not in starter
    assert "assert f(1)" in asserts and "f(2)" not in asserts
    again = load("code", *({"prompt": problem.prompt, "answer": problem.answer} for problem in problems))
    assert [problem.prompt for problem in again.problems] == prompts

    assert load("code", {"prompt": turn("A"), "answer": CALL}).problems[0].prompt == "A"
    instructed = load("code", *rows[:2], instruction="Do.").problems
    assert [problem.prompt for problem in instructed] == ["A\n\nDo.", "B\n\nThe tests call the function `add`.\n\nDo."]


def test_problems_without_usable_tests_are_counted(load):
    empty = ["", None, "{}", [], {"inputs": [], "outputs": []}, {"asserts": []}]
    untyped = {"prompt": "P", "test_list": [{"input": "[1]", "output": [1]}], "starter_code": "def f(x):"}
    source = load("code", *({"prompt": "P", "answer": tests} for tests in [*empty, STDIN, json.dumps(STDIN)]), untyped)
    assert (len(source.problems), source.duplicates, source.unanswered) == (1, 1, 7)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("print(3)", "not valid JSON"),
        (42, "must be JSON such as"),
        ({"input": "1", "output": "2"}, "They have: input, output"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs but 0 outputs"),
    ],
)
def test_malformed_tests_are_an_error_unless_they_are_rare(tests, message, load):
    rows = [{"prompt": "P", "answer": tests}, *({"prompt": f"P{i}", "answer": STDIN} for i in range(19))]
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}.*\n1 of 19 rows"):
        load("code", *rows[:19])
    assert load("code", *rows).unanswered == 1


def test_tests_may_be_long_and_hold_long_integers(load, tmp_path):
    long = {"inputs": ["1" * MAX_ROW], "outputs": ["1"]}
    for name in ("a.jsonl", "a.parquet"):
        assert json.loads(load("code", {"prompt": "P", "answer": long}, name=name).problems[0].answer) == long

    tests = '{"inputs": [[1]], "outputs": [%s], "fn_name": "f"}' % ("7" * 9000)
    usual = sys.get_int_max_str_digits()
    file = tmp_path / "a.jsonl"
    file.write_text("".join(f'{{"prompt": "P", "response": "", "answer": {a}}}\n' for a in (tests, json.dumps(tests))))
    assert [problem.answer for problem in sources.load(str(file), sources.RowFormat(task="code")).problems] == [tests]
    assert [row.problem.answer for row in sources.responses(str(file), sources.RowFormat(task="code"))] == [
        tests,
        tests,
    ]
    assert sys.get_int_max_str_digits() == usual


def test_the_maths_rows_of_a_mixed_file_are_not_held(tmp_path):
    rows = [
        {"prompt": turn(f"{i:9000}"), "ability": "math", "reward_model": {"ground_truth": "1"}} for i in range(3000)
    ]
    rows.append({"prompt": turn("P"), "ability": "code", "reward_model": {"ground_truth": json.dumps(STDIN)}})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "a.parquet")
    tracemalloc.start()
    try:
        source = sources.load(str(file), sources.RowFormat(task="code"))
        assert tracemalloc.get_traced_memory()[1] < 9_000_000  # a third of their text
    finally:
        tracemalloc.stop()
    assert (source.rows, source.skipped) == (1, 3000)


def test_apps_s_folders(tmp_path):
    for folder, tests in (("train/1", CALL), ("train/2", None), ("test/1", STDIN)):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "question.txt").write_text("Add.")
        if tests:
            (tmp_path / folder / "input_output.json").write_text(json.dumps(tests))
    (tmp_path / "train/1/starter_code.py").write_text("def add(x, y):")
    source = sources.load(str(tmp_path / "train"), sources.RowFormat(task="code"))
    [problem] = source.problems
    assert json.loads(problem.answer) == CALL and "def add(x, y):" in problem.prompt and source.unanswered == 1
    with pytest.raises(UserError, match="several sets"):
        sources.load(str(tmp_path), sources.RowFormat(task="code"))
    with pytest.raises(UserError, match="task.reward=code"):
        sources.load(str(tmp_path / "train"))


@pytest.mark.parametrize(
    ("columns", "golds"),
    [
        ({"golden_answers": ["Ann", "", " Anne"], "answer": "other"}, ["Ann", "Anne"]),
        ({"reward_model": {"ground_truth": {"target": ["Ann", "Anne"]}}}, ["Ann", "Anne"]),
        ({"answer": '["Ann", "Anne"]'}, ["Ann", "Anne"]),
        ({"answer": '{"target": ["Ann"]}'}, ["Ann"]),
        ({"answer": "Zoe\u0301"}, ["Zo\u00e9"]),
        ({"answer": 1984.0}, ["1984"]),
        ({"answer": ["#### 1,000", "a \\boxed{b}", "[REC]"]}, ["#### 1,000", "a \\boxed{b}", "[REC]"]),
    ],
)
def test_layouts_of_gold_answers(columns, golds, load):
    assert load("search", {"question": "Who?", **columns}).problems[0].answer == golds


@pytest.mark.parametrize("answer", ["['Ann', 'Anne']", {"value": "Ann"}, [["Ann"]]])
def test_gold_answers_that_would_be_misread_are_refused(answer, load):
    with pytest.raises(UserError, match="line 1: the answer"):
        load("search", {"question": "Who?", "answer": answer})


def test_only_a_bare_question_is_taught_the_protocol(load):
    def prompt(given, **options):
        return load("search", {"prompt": given, "answer": "Ann"}, **options).problems[0].prompt

    taught = prompt("Who?")
    assert all(f"<{tag}>" in taught for tag in ("think", "search", "information", "answer"))
    assert taught.endswith("\nQuestion: Who?") and prompt(taught) == taught
    assert prompt(turn("Who?")) == "Who?" and prompt("Who?", instruction="Do.") == "Who? Do."


def test_overlap_sees_through_the_tasks_instructions(load):
    ours = load("search", *({"question": text, "answer": "a"} for text in ("who is it", "what is it"))).problems
    worded = turn("Use <search> </search>, then <answer> </answer>. Be brief. Question: what is it?\n")
    assert overlap.shared(ours, load("search", {"prompt": worded, "answer": "a"}).problems) == [1]

    rows = [("Add.", STDIN, ""), ("Sum.", CALL, ""), ("Total.", CALL, "def add():"), ("Other.", STDIN, "")]
    ours = load("code", *({"prompt": text, "answer": a, "starter_code": code} for text, a, code in rows)).problems
    theirs = load("code", *({"prompt": turn(f"{row[0]}\n\nUse Python."), "answer": STDIN} for row in rows[:3]))
    assert overlap.shared(ours, theirs.problems) == [0, 1, 2]


@pytest.mark.parametrize(("name", "task", "right"), [("mbpp", "math", "code"), ("aime24", "search", "math")])
def test_a_known_source_is_refused_under_another_task(name, task, right):
    with pytest.raises(UserError, match=f"{name} has {right} problems, but task.reward is {task}.\n.*reward={right}"):
        sources.load(name, sources.RowFormat(task=task))


@pytest.mark.parametrize(
    ("row", "task", "right"),
    [
        ({"prompt": "P", "answer": json.dumps(STDIN)}, "search", "code"),
        ({"text": "P", "test_list": ["a"]}, "math", "code"),
        ({"prompt": "P", "reward_model": {"ground_truth": {"target": ["a"]}}}, "math", "search"),
        ({"question": "P", "golden_answers": ["a"]}, "code", "search"),
    ],
)
def test_a_file_for_another_task_names_that_task(row, task, right, load):
    with pytest.raises(UserError, match=f"--config.task.reward={right}"):
        load(task, row)


def test_gzip_is_streamed_and_damage_is_explained(tmp_path, monkeypatch):
    packed = gzip.compress(b"".join(b'{"id": %d}\n' % i for i in range(10**4)))
    (file := tmp_path / "a.jsonl.gz").write_bytes(packed[:-20])
    rows = files.read(str(file))
    assert next(rows).value == {"id": 0}
    with pytest.raises(UserError, match="Could not read .*a.jsonl.gz"):
        list(rows)
    monkeypatch.setattr(files, "MAX_JSON_BYTES", len(packed))
    (file := tmp_path / "a.json.gz").write_bytes(packed)
    with pytest.raises(UserError, match="the limit for JSON"):
        list(files.read(str(file)))


@pytest.mark.parametrize(
    ("path", "rows", "unanswered"),
    [
        ("code/HumanEval.jsonl.gz", 164, 0),
        ("code/mbpp.jsonl", 974, 0),
        ("code/apps_150.jsonl", 150, 98),
        ("code/apps_raw", 5, 0),
        ("code/taco_5.jsonl", 5, 0),
        ("code/code_contests_test.json", 50, 0),
        ("code/codeforces_test.json", 50, 0),
        ("code/leetcode_train.json", 100, 0),
        ("search/hotpotqa_in_corpus.jsonl", 100, 0),
        ("search/2wikimultihopqa_in_corpus.jsonl", 101, 0),
        ("search/qa/nq_flashrag_original.jsonl", 17, 0),
        *((f"search/qa/{name}.jsonl", 300, 0) for name in ("nq_test", "popqa_test", "triviaqa")),
        *((f"search/qa/{name}_dev.jsonl", 300, 0) for name in ("hotpotqa", "2wikimultihopqa")),
    ],
)
def test_real_samples(path, rows, unanswered):
    source = sources.load(str(needs.shared(f"data/{path}")), sources.RowFormat(task=path.partition("/")[0]))
    assert (source.rows, source.unanswered) == (rows, unanswered)
