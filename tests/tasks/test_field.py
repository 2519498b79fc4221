"""Data as users bring it. The files in ../shared/field were made up for this project; their labels are a model's."""

import json

import needs
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from ripo_jax import cli
from ripo_jax.core.errors import UserError
from ripo_jax.rewards.grading import Grader, Reward
from ripo_jax.tasks import flaws, sources

OWN = "own.py:reward"
OPTIONS = ["21", "27", "29", "33"]


def field(name, **options):
    return sources.load(f"{needs.shared('field/files')}/{name}", sources.RowFormat(**options))


def answers(source):
    return [problem.answer for problem in source.problems]


def counts(tallies):
    return {reason: tally.count for reason, tally in tallies.items()}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(str(path), table.schema) as stream:
            stream.write_table(table)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def load(tmp_path):
    return lambda *rows, name="a.jsonl", **options: sources.load(
        write(tmp_path / name, rows), sources.RowFormat(**options)
    )


@pytest.mark.parametrize("name", ["grading.jsonl", "programs.jsonl"])
def test_grade_gives_the_expected_rewards(name, capsys):
    file = needs.ROOT / "tests/data/field" / name
    flags = []
    if name == "programs.jsonl":
        needs.bubblewrap()
        flags = ["--config.task.reward=code"]
    cli.main(["grade", str(file), *flags])
    rewards = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    rows = map(json.loads, file.read_text().splitlines())
    assert [row for row, reward in zip(rows, rewards, strict=True) if reward != row["expected"]] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shards", ["7", "8", "9", "10", "11", "12"]),
        ("shards/data/train-*1-of-*.parquet", ["10", "11", "12"]),
        ("saved_to_disk", ["7", "8", "9", "10"]),
        ("json_text_golds.parquet", [["48"], ["12", "twelve"], ["2, 9"]]),
        ("with_reply.jsonl", ["7", "8", "9"]),
        ("sharegpt.jsonl", ["7", "8", "9"]),
        ("content_parts.jsonl", ["7", "8", "9"]),
        ("choices.parquet", ["C", "A"]),
        ("worked_solutions.jsonl", ["36", "9", "5"]),
        ("placeholders.jsonl", ["5"]),
        ("spreadsheet_errors.csv", ["3,14", "02-Jan"]),
        ("title_row.csv", ["9", "3.5"]),
    ],
)
def test_the_golds_of_each_file(name, expected):
    source = field(name)
    assert answers(source) == expected
    assert all([message["role"] for message in problem.messages] == ["user"] for problem in source.problems)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("decimal_commas.csv", "line 2: '1,5' seems to have a decimal comma"),
        ("unescaped_latex.jsonl", "line 1: .* control character.*\n.*backslash must be doubled"),
        ("pretemplated.parquet", "For such problems, set --config.task.reward=YOUR_FILE"),
    ],
)
def test_files_that_are_refused(name, message):
    with pytest.raises(UserError, match=message):
        field(name)


def test_data_shows_what_was_dropped_and_what_is_doubtful(capsys):
    cli.main(["data", str(needs.shared("field/files/spreadsheet_errors.csv"))])
    dropped, doubtful = " ".join(capsys.readouterr().out.split()).split("Doubtful: 2")
    assert all(text in dropped for text in ("No answer: 3", "line 3: '#DIV/0!'", "'#N/A'", "'NaN'"))
    assert "line 2: '3,14'" in doubtful and "line 6: '02-Jan'" in doubtful


def test_skywork_s_tests_pass_right_programs_alone(load):
    needs.bubblewrap()
    unrun = {"assert_case": ["def test_it():\n    assert thrice(2) == 6"]}
    problems = field("assert_case.parquet", task="code").problems
    problems += load({"prompt": "Write thrice(n).", "answer": json.dumps(unrun)}, task="code").problems
    programs = [
        "print(int(input()) * 2{})",
        "def twice(n): return n * 2{}",
        "class Solution:\n    def half(self, n): return math.floor(n / 2){}",
        "def thrice(n): return n * 3{}",
    ]
    with Grader(Reward("code"), 1) as grader:
        for program, problem in zip(programs, problems, strict=True):
            texts = (f"```python\n{program.format(fault)}\n```" for fault in ("", " + 1"))
            assert [grader.submit(text, problem).result().reward for text in texts] == [1, 0], program


@pytest.mark.parametrize(
    ("files", "name", "read"),
    [
        (["train/data-0.arrow", "train/cache-1f.arrow", "test/data-0.arrow"], "", [0]),
        (["train/data-0.arrow", "test/data-0.arrow"], ":test", [1]),
        (["Train.jsonl", "Test.jsonl", ".cache/train.jsonl"], "/", [0]),
        (["b.jsonl", "a.jsonl", "a.parquet", "b.parquet"], "", [2, 3]),
        (["test-0.parquet", "test-1.parquet"], "", [0, 1]),
        (["easy/train.jsonl", "hard/train.jsonl"], ":hard/train", [1]),
        (["easy/train.jsonl", "hard/train.parquet", "hard/test.jsonl"], "/**/*", [0, 1]),
        (["train.jsonl", "val.jsonl"], "/*.jsonl:val", [1]),
        (["train1.jsonl", "train2.jsonl", "test1.jsonl"], "/*", [0, 1]),
        (["trainset.jsonl", "testset.jsonl"], "", [0]),
        (["algebra.jsonl", "heldout.jsonl"], "", "no files for the split 'train'"),
        (["train-00000-of-00003.jsonl", "train-00002-of-00003.jsonl"], "", "has 2 of the 3 files of train"),
        (["set[1].jsonl"], "/set[1].jsonl", [0]),
        (["easy/train.jsonl", "hard/train.jsonl"], "", "several sets of files"),
        (["dev.jsonl", "test.jsonl"], "", "no files for the split 'train'"),
        (["a.parquet", "b.jsonl"], "", "has both a.parquet and b.jsonl"),
        (["a.jsonl"], "/*.csv", "no data files"),
    ],
)
def test_folders_and_globs(files, name, read, tmp_path):
    folder = tmp_path / "test set"
    for i, file in enumerate(files):
        write(folder / file, [{"prompt": "Which?", "answer": i}])
    (folder / "dataset_dict.json").write_text("{}")
    if isinstance(read, str):
        with pytest.raises(UserError, match=read):
            sources.load(f"{folder}{name}")
    else:
        assert answers(sources.load(f"{folder}{name}")) == list(map(str, read))


def test_a_folder_of_links_as_in_the_hub_s_cache(tmp_path, monkeypatch):
    (tmp_path / "snapshot/data").mkdir(parents=True)
    (tmp_path / "snapshot/data/train.jsonl").symlink_to(write(tmp_path / "blob", [{"prompt": "Which?", "answer": 1}]))
    monkeypatch.chdir(tmp_path / "snapshot")
    assert [answers(sources.load(name)) for name in (".", "data", "*/*.jsonl")] == [["1"]] * 3


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("[2, 7]", "[2, 7]"),
        ("{1, 2}", "{1, 2}"),
        ("['48', 'forty-eight']", ["48", "forty-eight"]),
        (r'["\sqrt{2}"]', [r"\sqrt{2}"]),
        ('"48"', "48"),
        ("{'ground_truth': '48', 'style': 'rule'}", "48"),
        ("<think>Is the answer: 3?</think>\n<answer>\n$4$\n</answer>", "$4$"),
        ("Add them.\n**Final answer:** $3.5$. I hope that it is right.", "$3.5$"),
        ("So the answer is 1,200.", "1,200"),
        (r"The roots are $\boxed{2}$ and $\boxed{3}$.", "2, 3"),
        (r"First $\boxed{4}$, and adding five gives \boxed{9}. So it is \boxed{9}.", "9"),
        ("#### Step 1\nAdd.\n#### Step 2\nIt is \\boxed{9}.", "9"),
        (r"So $x=\boxed{2}$, $y=\boxed{\frac{1}{3}}$.", r"x=2, y=\frac{1}{3}"),
        (r"It is $(\boxed{2},\boxed{3})$.", "(2, 3)"),
        (r"So $\boxed 5$.", "5"),
        ("So the answer is 5 because 2+3=5.\nCheck: the answer is right.", "5"),
        ("meet me at the old bridge at noon tomorrow", "meet me at the old bridge at noon tomorrow"),
        ("No solution.", "No solution."),
        ("The Lord of the Rings", "The Lord of the Rings"),
        ("by is it of so the to was we", "by is it of so the to was we"),
        ("unknown", "unknown"),
    ],
)
def test_a_gold(cell, gold, load):
    assert answers(load({"prompt": "Take: we was to the so of it is by", "answer": cell})) == [gold]


@pytest.mark.parametrize(
    ("column", "cell", "reason"),
    [
        *(
            ("answer", cell, flaws.PLACEHOLDER)
            for cell in ("Proof.", "N/A", "#VALUE!", "#NAME?", "nan", "?", '["proof"]')
        ),
        ("answer", "See the figure.", flaws.PROSE),
        ("answer", "Since $n$ or $n+1$ is even, so is their product, which ends the proof", flaws.PROSE),
        ("solution", "Add both numbers together", flaws.PROSE),
        ("solution", "The answer is left to the reader as an exercise.", flaws.PROSE),
        ("solution", "由题意可知两数之和必为偶数", flaws.PROSE),
        ("solution", "So $2x=10$, $x=5$", flaws.PROSE),
        ("solution", r"The least is $\boxed{2}$ and the greatest is $\boxed{3}$.", flaws.SEVERAL),
        ("solution", "(a) $\\boxed{2}$\n(b) $\\boxed{3}$", flaws.SEVERAL),
        ("answer", r"\text{proof}", flaws.PLACEHOLDER),
        ("answer", "[]", flaws.EMPTY),
    ],
)
def test_a_row_that_no_answer_could_win_is_dropped_unless_the_reward_is_own(column, cell, reason, load):
    rows = [{"prompt": "Why?", column: cell}, {"prompt": "Half of ten?", column: "5"}]
    source = load(*rows)
    assert (answers(source), counts(source.dropped), source.rows) == (["5"], {reason: 1}, 2)
    assert len(load(*rows, task=OWN).problems) == 2


def test_a_known_benchmark_keeps_all_its_problems(tmp_path, monkeypatch):
    file = write(
        tmp_path / "a.jsonl", [{"problem": "Why \frac?", "answer": cell} for cell in ("proof", "See the figure.")]
    )
    monkeypatch.setattr(sources.places, "find", lambda *_: [file])
    assert answers(sources.load("math500")) == ["proof", "See the figure."]


def test_a_short_solution_is_its_own_answer(load):
    cells = ["No solution.", "All real numbers.", "5 square units.", "f(x) = x for all real x"]
    assert answers(load(*({"prompt": "Which?", "solution": cell} for cell in cells))) == cells


def test_a_list_as_text_is_one_answer_if_the_prompt_asks_for_a_list(load):
    source = load(*({"prompt": prompt, "answer": '["a", "b"]'} for prompt in ("Sort b, a.", "Name a letter.")))
    assert (answers(source), counts(source.doubtful)) == (['["a", "b"]', ["a", "b"]], {flaws.ALTERNATIVES: 1})


def test_a_trusted_source_keeps_what_would_be_refused(load):
    rows = [
        {"answer": '{"a": 1}'},
        {"answer": "1", "chat_template_kwargs": "none"},
        {"answer": "9", "options": OPTIONS},
    ]
    assert answers(load(*({"prompt": "Which?"} | row for row in rows), trusted=True)) == ['{"a": 1}', "1", "9"]


def test_a_few_golds_that_name_no_option_are_dropped(load):
    source = load(*({"question": f"Is {i}?", "choices": OPTIONS, "answer": i % 4 if i else -1} for i in range(21)))
    assert (answers(source), counts(source.dropped)) == (list("BCDA" * 5), {flaws.NO_OPTION: 1})


def test_an_own_reward_gets_json_text_as_it_was_stored(load):
    assert answers(load({"prompt": "Which?", "answer": '["48"]'}, task=OWN)) == ['["48"]']


def test_a_few_lost_backslashes_are_counted_and_many_refused(load):
    rows = [{"prompt": "2 \times 3?", "answer": "6"}, {"prompt": "Half?", "answer": "\frac{1}{2}"}]
    sound = [{"prompt": f"Is\t{i}\nnext to\ttheta?", "answer": "1"} for i in range(40)]
    source = load(*rows, *sound)
    assert (counts(source.dropped), counts(source.doubtful)) == ({flaws.DAMAGED_GOLD: 1}, {flaws.DAMAGED_PROMPT: 1})
    for row, name in zip(rows, ("times", "frac"), strict=True):
        with pytest.raises(UserError, match=rf"line 1: the \\{name[0]} of \\{name} has become"):
            load(row, *sound[:5])
    assert len(load(rows[0], name="published.parquet").problems) == 1
    with pytest.raises(UserError, match=r"line 1: the \\n of \\nu has become"):
        load({"prompt": "Which letter?", "answer": "$\nu$"})


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": OPTIONS, "answer": 2},
        {"options": OPTIONS, "answer": "(c)"},
        {"answer_choices": "['21' '27'\n '29' '33']", "answer": "C. 29"},
        {f"option{i}": text for i, text in enumerate(OPTIONS, 1)} | {"answer": "3"},
        {"options": json.dumps(OPTIONS), "answer": "29"},
        {"choices": {"label": ["1", "2", "3", "4"], "text": OPTIONS}, "answerKey": "3"},
        {"options": dict(zip("ABCD", OPTIONS, strict=True)), "answer": "C"},
        {"options": [f"{letter}){text}" for letter, text in zip("ABCD", OPTIONS, strict=True)], "correct": "C"},
        dict(zip("ABCD", OPTIONS, strict=True)) | {"answer": "C", "E": ""},
        dict(zip("abcd", OPTIONS, strict=True)) | {"answer": "C"},
        {f"Option {letter}": text for letter, text in zip("ABCD", OPTIONS, strict=True)} | {"answer": "C"},
        {"question": "Prime?\n\nA. 21\nB. 27\nC. 29\nD. 33", "choices": OPTIONS, "answer": 2},
    ],
)
def test_options_are_lettered_in_the_prompt(columns, load):
    (problem,) = load({"question": "Prime?"} | columns).problems
    assert (problem.prompt, problem.answer) == ("Prime?\n\nA. 21\nB. 27\nC. 29\nD. 33", "C")


@pytest.mark.parametrize(
    ("golds", "letters"),
    [((2, 0), "CA"), ((2, 3), "BC"), ((2, 7), "AC"), ((2, 1), None), ((0, 3), None)],
    ids=["from 0", "from 1", "by text", "ambiguous", "neither"],
)
def test_the_whole_source_decides_what_a_number_among_options_means(golds, letters, load):
    rows = [
        {"question": "Which?", "choices": options, "answer": gold}
        for options, gold in zip((["2", "1", "5"], ["1", "6", "7"]), golds, strict=True)
    ]
    if letters:
        assert answers(load(*rows, name="a.parquet")) == list(letters)
    else:
        with pytest.raises(UserError, match="letter"):
            load(*rows)
        assert answers(load(*rows, task=OWN)) == list(map(str, golds))


def test_a_conversation_keeps_its_history_and_gives_up_its_reply(load):
    turns = [("human", "One?"), ("gpt", "1"), ("human", "Two?"), ("gpt", "The answer is 2.")]
    (problem,) = load({"system": "Count.", "conversations": [{"from": a, "value": b} for a, b in turns]}).problems
    expected = [("system", "Count."), ("user", "One?"), ("assistant", "1"), ("user", "Two?")]
    assert [(m["role"], m["content"]) for m in problem.messages] == expected and problem.answer == "2"


def test_a_part_that_is_not_text_is_refused_by_name(load):
    parts = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "cat.png"}}]
    with pytest.raises(UserError, match="line 1: a message has a part of type image_url"):
        load({"prompt": [{"role": "user", "content": parts}], "answer": "cat"})


def test_tools_tell_rows_apart_and_lose_parquet_s_padding(load):
    tools = [[{"name": "f", "parameters": {key: {"type": "string"}}}] for key in ("city", "day")]
    source = load(*({"prompt": "Call it.", "answer": "x", "tools": own} for own in tools), name="a.parquet")
    assert [problem.template_arguments for problem in source.problems] == [{"tools": own} for own in tools]
