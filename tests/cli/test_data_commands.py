"""`data` and `grade`, and the sources whose clients must be kept off the network."""

import json
import logging
import os
import subprocess
import sys

import needs
import processes
import pytest

from ripo_jax import cli, config_files
from ripo_jax.tasks.sources import BOX_INSTRUCTION

# The real builder, with its download replaced by the samples.
TFDS = """
import sys
import tensorflow_datasets as tfds
files = {split: f"{sys.argv[1]}/{split}.jsonl" for split in ("train", "test")}
tfds.download.DownloadManager.download_and_extract = lambda self, urls: files
from ripo_jax import cli
for name in sys.argv[2:]:
    try:
        cli.main(["data", name, "--json"])
    except SystemExit as error:
        print(error, file=sys.stderr)
assert "tensorflow" not in sys.modules
"""
BUCKET = """
import io, bucket, pyarrow, pyarrow.parquet
server = bucket.serve()
pyarrow.parquet.write_table(pyarrow.table({"prompt": ["p"], "answer": [1]}), stream := io.BytesIO())
server.objects.update({"a.parquet": (1, stream.getvalue()), "a.csv": (2, b"prompt;answer\\r\\nc;007")})
from ripo_jax import cli
for name in ("a.parquet", "a.csv", "absent.csv"):
    cli.main(["data", f"gs://bucket/{name}", "--json"])
"""


@pytest.fixture
def run(capsys, monkeypatch):
    for name in ("handlers", "propagate", "level"):  # `main` sets them
        monkeypatch.setattr(logger := logging.getLogger("ripo_jax"), name, getattr(logger, name))

    def run(*arguments):
        cli.main(list(map(str, arguments)))
        return capsys.readouterr()

    return run


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parsed(text):
    return list(map(json.loads, text.splitlines()))


def graded(result):
    return [(row["reward"], row["status"]) for row in parsed(result.out)]


def test_data_shows_counts_overlap_and_the_prompt_of_the_model(run, settings, tmp_path):
    rows = [("1+1", 2), ("1+1", 2), ("1+1", 3), ("2+2", ""), ("3" * 30, 1), ("4+4", 8)]
    mine = write(tmp_path / "mine.jsonl", *({"q": q, "answer": a} for q, a in rows))
    held = write(tmp_path / "held.jsonl", {"prompt": "4 + 4", "answer": 8}, {"prompt": "5+5", "answer": 10})
    config = settings(task__reward="math", task__eval=f"{held},absent", task__prompt_column="q,prompt")
    result = run("data", mine, processes.config_flag(config, tmp_path))
    shown = " ".join(result.out.split())
    for fact in (
        "Rows: 6",
        "Duplicates: 1",
        "No answer: 1",
        "Problems: 4",
        "Same prompt: 1",
        "Overlong: 1 over 20",
    ):
        assert fact in shown
    assert f"Also in {config.task.train}: 0 Also in {held}: 1 4+4 Also in absent: unknown" in shown
    assert "as the model will see it: <s>1+1= Its answer: 2" in shown
    assert result.err.count("ask for no answer format") == 1


def test_data_as_json_takes_overrides_alone_and_reads_back(run, tmp_path):
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": f"b {BOX_INSTRUCTION}"}]
    file = write(tmp_path / "a.jsonl", {"problem": "a", "answer": 1.0}, {"prompt": turns, "answer": ["x", "y"]})
    text = run("data", file, "--json", f"--config.task.instruction={BOX_INSTRUCTION}").out
    assert parsed(text) == [{"prompt": f"a {BOX_INSTRUCTION}", "answer": "1"}, {"prompt": turns, "answer": ["x", "y"]}]
    file.write_text(text)
    assert run("data", file, "--json").out == text
    with pytest.raises(SystemExit, match="Did you mean task.instruction"):
        run("data", file, "--config.task.instructions=x")


def test_grade_needs_no_config_and_no_jax(tmp_path):
    (file := tmp_path / "a.csv").write_text("Response;Answer\n\\boxed{0.5};1/2\n\\boxed{8};007\nseven;7\n")
    code = "import sys; sys.modules['jax'] = None\nfrom ripo_jax import cli; cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "grade", file], cwd=needs.ROOT, capture_output=True, text=True)
    assert [tuple(row.values()) for row in parsed(result.stdout)] == [(1, "graded"), (0, "graded"), (0, "no_answer")]
    assert "Mean reward 0.3333 over 3 responses. No readable answer: 1." in result.stderr


def test_grade_scores_stored_rows_as_their_run_did(run, tmp_path):
    stored = {"problem": 0, "prompt": "<s>q", "answer": "7", "reward": 0.5, "status": "graded", "finished": True}
    file = write(
        tmp_path / "a.jsonl",
        stored | {"response": "7"},  # a rollout: `arithmetic` is graded by its last number
        stored | {"response": "7", "finished": False},
        stored | {"response": "7", "answer_format": "boxed"},
        stored | {"response": "Answer: 7\nnot 8", "answer_format": "answer_line"},
    )
    result = run("grade", file, "--config=quickstart", "--config.task.workers=1", "--config.task.answer_column=key")
    assert graded(result) == [(1, "graded"), (0, "no_answer"), (0, "no_answer"), (1, "graded")]


def test_grade_gives_an_own_reward_the_problem_and_names_rows_that_fail(run, tmp_path):
    (tmp_path / "own.py").write_text("def reward(response, problem): return len(problem.prompt) + problem.extra['n']")
    rows = [{"prompt": "abc", "extra": {"n": 1}}, {"question": "ab", "n": 5}, {}]
    file = write(tmp_path / "a.jsonl", *(row | {"response": ""} for row in rows))
    result = run("grade", file, f"--config.task.reward={tmp_path}/own.py:reward")
    assert graded(result) == [(4, "graded"), (7, "graded"), (0, "error")]
    assert "a.jsonl, line 3: not graded: KeyError" in result.err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 1}, "no column named response"),
        ({"response": None, "answer": 1}, "the response must be text"),
        ({"response": "", "answer": ""}, "the answer is empty"),
        ({"response": "", "answer": 1, "finished": "maybe"}, "finished must be true or false"),
    ],
)
def test_grade_names_a_broken_row(row, message, run, tmp_path):
    with pytest.raises(SystemExit, match=f"a.jsonl, line 2: {message}"):
        run("grade", write(tmp_path / "a.jsonl", {"response": "", "answer": 1}, row))


def test_data_finds_the_task_of_a_file_and_shows_only_the_start_of_its_tests(run, tmp_path):
    tests = {"inputs": ["1" * 10**5, "2"], "outputs": ["3", "4"]}
    file = write(tmp_path / "a.jsonl", {"prompt": "Add.", "answer": json.dumps(tests)}, {"prompt": "No.", "answer": ""})
    result = run("data", file)
    assert "--config.task.reward=code" in result.err and "Warning" not in result.err and len(result.out) < 2000
    assert "No usable tests: 1, dropped" in result.out and "median 2, most 2" in result.out
    with pytest.raises(SystemExit, match="line 1: the answer in answer is a program's tests.\n.*task.reward=code"):
        run("data", file, "--config.task.reward=math")

    result = run("data", write(file, {"question": "Who?", "golden_answers": ["Ann", "Anne"]}))
    assert "Question: Who?\n\nIts answer: Ann  or  Anne" in result.out and "Warning" not in result.err


def isolated(code, *arguments, **env):
    env = os.environ | env | {"PYTHONPATH": f"{needs.ROOT}:{needs.ROOT / 'tests'}", "NO_GCE_CHECK": "true"}
    command = [*needs.no_network(), sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_gsm8k_through_tfds_without_tensorflow(tmp_path):
    expected = []
    for split in ("train", "test"):
        lines = needs.shared(f"data/math/gsm8k/{split}.jsonl").read_bytes().splitlines()[:200]
        rows = parsed(write(tmp_path / f"{split}.jsonl", *map(json.loads, lines)).read_text())
        expected.append({(row["question"], row["answer"].split("#### ")[1].replace(",", "")) for row in rows})
    names = ["tfds:gsm8k", "tfds:gsm8k:test", "tfds:gsm8k:dev", "tfds:gsm9k"]
    result = isolated(TFDS, tmp_path, *names, TFDS_DATA_DIR=str(tmp_path / "new" / "tfds"))
    found = [tuple(row.values()) for row in parsed(result.stdout)]
    assert result.returncode == 0 and [set(found[:200]), set(found[200:])] == expected, result.stderr
    assert "has no split 'dev'. It has: train, test" in result.stderr and "Could not load tfds:gsm9k" in result.stderr


def test_without_array_record_the_recipe_takes_gsm8k_from_the_hub(run, monkeypatch):
    for name in ("array_record", "tensorflow_datasets"):  # the second, so that a fault here reaches no network
        monkeypatch.setitem(sys.modules, name, None)
    task = config_files.recipe("ppo_gsm8k").task
    assert (task.train, task.eval) == ("gsm8k", "gsm8k_test")
    with pytest.raises(SystemExit, match="needs the package array_record.*\n.*gsm8k and gsm8k_test"):
        run("data", "tfds:gsm8k")


def test_files_in_a_bucket():
    result = isolated(BUCKET)
    assert parsed(result.stdout) == [{"prompt": "p", "answer": "1"}, {"prompt": "c", "answer": "007"}], result.stderr
    assert "There is no file gs://bucket/absent.csv" in result.stderr


def test_grade_runs_programs_and_matches_answers(run, tmp_path):
    needs.bubblewrap()
    tests = {"inputs": ["1", "2"], "outputs": ["2", "4"]}
    file = write(tmp_path / "a.jsonl", *({"response": f"print({x})", "answer": tests} for x in ("2*int(input())", 2)))
    result = run("grade", file, "--config.task.reward=code", "--config.code.partial_credit=true")
    assert graded(result) == [(1, "graded"), (0.5, "graded")]
    write(file, *({"response": "print(2)", "answer": x, "status": "graded"} for x in (None, tests)))
    assert graded(run("grade", file, "--config.task.reward=code")) == [(0, "error"), (0, "graded")]
    write(file, *({"response": text, "answer": ["Ann", "Anne"]} for text in ("<answer>anne</answer>", "Anne")))
    assert graded(run("grade", file, "--config.task.reward=search")) == [(1, "graded"), (0, "no_answer")]
