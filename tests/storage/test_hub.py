"""The real Hub client, against a stand-in for the Hub on loopback."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import huggingface_hub
import needs
import processes
import pyarrow
import pyarrow.parquet
import pytest

from ripo_jax.core.errors import UserError
from ripo_jax.tasks import catalogue, sources

COMMIT = "a" * 40
ROW = b'{"problem": "%s", "answer": "1"}\n'


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        commit = COMMIT if COMMIT in path else self.server.main
        if path.startswith("/api/datasets/") and "/tree/" not in path:
            body = json.dumps({"id": "/".join(path.split("/")[3:5]), "sha": commit}).encode()
        elif path.startswith("/api/datasets/"):
            prefix = f"/{path.removeprefix('/api/').partition('/tree')[0]}/"
            names = [name.removeprefix(prefix) for name in self.server.files if name.startswith(prefix)]
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]).encode()
        else:
            files = self.server.newer if commit != COMMIT else self.server.files
            body = files.get(path.replace("/resolve/main", "").replace(f"/resolve/{commit}", ""), 404)
        if body is None:
            return  # the connection drops
        status, body = (body, b"") if isinstance(body, int) else (200, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 200:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def python(model_dir, tmp_path):
    """Runs Python with the stand-in as its Hub, since the client reads its address on import."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    files = {
        f"/me/{repo}/{file.name}": file.read_bytes()
        for repo in ("tiny", "locked", "flaky")
        for file in model_dir.iterdir()
    }
    server.files = files | {
        "/me/locked/generation_config.json": 403,
        "/me/flaky/tokenizer_config.json": None,
        "/datasets/me/sums/README.md": b"",
        "/datasets/me/sums/data/train-0.jsonl": ROW % b"first",
        "/datasets/me/sums/data/train-1.jsonl": ROW % b"second",
        "/datasets/me/sums/data/test-0.jsonl": ROW % b"third",
        "/datasets/agentica-org/DeepScaleR-Preview-Dataset/deepscaler.json": b"[%s]" % (ROW % b"fourth"),
    }
    server.main = COMMIT
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    hub = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }

    def run(*arguments, offline="0"):
        env = (
            os.environ
            | hub
            | {"HF_HUB_OFFLINE": offline, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "PYTHONPATH": str(needs.ROOT)}
        )
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)

    run.files = server.files
    run.server = server
    yield run
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_a_model_is_fetched_and_then_works_offline(python):
    code = "from ripo_jax.models import tokenizer; from ripo_jax.storage import hub; f = hub.ModelFiles('me/%s')\n"
    code += "print(f.revision, tokenizer.Tokenizer(f).stop_ids)"
    assert python("-c", code % "tiny").stdout == python("-c", code % "tiny", offline="1").stdout == f"{COMMIT} (1, 2)\n"
    assert "Could not fetch generation_config.json of me/locked (HTTP 403)" in python("-c", code % "locked").stderr
    assert "Could not fetch tokenizer_config.json of me/flaky" in python("-c", code % "flaky").stderr
    python.files["/me/adapter/adapter_config.json"] = b'{"base_model_name_or_path": "me/tiny"}'
    assert {python("-c", code % "adapter", offline=offline).stdout for offline in "01"} == {f"{COMMIT} (1, 2)\n"}


FETCH = """
from ripo_jax.core import watchdog
from ripo_jax.storage import hub
from ripo_jax.tasks import sources
files = hub.ModelFiles("me/tiny")
for _ in range(2):
    files.require("tokenizer.json")
    print(watchdog.count())
for name in ["hf:me/sums", "hf:me/sums:test", "deepscaler", "hf:me/sums:dev"]:
    print(*(problem.prompt[:12] for problem in sources.load(name).problems))
"""


def test_data_sets_are_fetched_and_only_a_download_counts_as_progress(python):
    result = python("-c", FETCH)
    after_download, after_cache, *prompts = result.stdout.splitlines()
    assert int(after_download) == int(after_cache) > 0
    assert prompts == ["first second", "third", "fourth Let's"]
    assert "no files for the split 'dev'" in result.stderr


# A name, its repository and file by the data's README (a guess where that has none), a sample, and the Hub's columns.
SETS = """
dapo_math_17k BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet train/dapo_math_17k_sample.parquet
deepscaler agentica-org/DeepScaleR-Preview-Dataset/deepscaler.json train/deepscaler_sample.parquet problem answer
gsm8k openai/gsm8k/main/train-00000-of-00001.parquet gsm8k/train.jsonl
gsm8k_test openai/gsm8k/main/test-00000-of-00001.parquet gsm8k/test.jsonl
aime24 HuggingFaceH4/aime_2024/data/train-00000-of-00001.parquet eval/aime.parquet problem answer
aime25 math-ai/aime25/test.jsonl eval/aime25.parquet problem answer
amc23 math-ai/amc23/test-00000-of-00001.parquet eval/amc23_40.parquet question answer
amc83 AI-MO/aimo-validation-amc/amc.jsonl eval/amc.parquet problem answer
hmmt25 MathArena/hmmt_feb_2025/data/train-00000-of-00001.parquet matharena/hmmt_feb_2025.parquet
brumo25 MathArena/brumo_2025/data/train-00000-of-00001.parquet matharena/brumo_2025.parquet
cmimc25 MathArena/cmimc_2025/data/train-0.parquet matharena/cmimc_2025.parquet
smt25 MathArena/smt_2025/data/train-0.parquet matharena/hmmt_feb_2025.parquet
math500 HuggingFaceH4/MATH-500/test.jsonl eval/math.parquet problem answer
minerva math-ai/minervamath/test.jsonl eval/minerva.parquet question answer
olympiad_bench Hothan/OlympiadBench/OlympiadBench/{0}/{0}.parquet eval/olympiad_bench.parquet question final_answer
""".format("OE_TO_maths_en_COMP")
LOAD = """
import json, sys
from ripo_jax.tasks import formats, sources
for name in sys.argv[1:]:
    source = sources.load(name, sources.RowFormat("last_number", "Not for these.", "nor", "these"))
    warning = formats.mismatch(name, source.problems)
    first = source.problems[0]
    print(json.dumps([source.rows, first.prompt, first.answer_format, warning]))
"""


def hub_copy(sample, columns, path):
    """The sample's first rows as the Hub has them, with no instruction unless they are DAPO's."""
    file = needs.shared(f"data/math/{sample}")
    if file.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(file)[:30].to_pylist()
    else:
        rows = list(map(json.loads, file.read_bytes().splitlines()[:30]))
    if columns:
        prompts = [row["prompt"][0]["content"].removesuffix(f" {catalogue.BOX_INSTRUCTION}") for row in rows]
        golds = [row["reward_model"]["ground_truth"] for row in rows]
        rows = [dict(zip(columns, pair, strict=True)) for pair in zip(prompts, golds, strict=True)]
    if path.endswith(".parquet"):
        return rows, parquet_of(rows)
    return rows, (json.dumps(rows) if path.endswith(".json") else "\n".join(map(json.dumps, rows))).encode()


def test_every_known_source_is_fetched_and_then_loads_offline(python):
    expected = {}
    for name, path, sample, *columns in map(str.split, SETS.strip().splitlines()):
        rows, python.files[f"/datasets/{path}"] = hub_copy(sample, columns, path)
        if name == "dapo_math_17k":
            expected[name] = [len(rows), rows[0]["prompt"][0]["content"], "answer_line", None]
        else:
            question = rows[0].get("problem") or rows[0]["question"]
            expected[name] = [len(rows), f"{question} {catalogue.BOX_INSTRUCTION}", "boxed", None]
    assert set(expected) == {name for name, known in catalogue.KNOWN.items() if known.repo and known.task == "math"}
    for offline in "01":
        result = python("-c", LOAD, *expected, offline=offline)
        assert list(map(json.loads, result.stdout.splitlines())) == list(expected.values()), result.stderr
        assert "smt25 should have 53 rows, but MathArena/smt_2025 has 30" in result.stderr
        python.files.clear()


def parquet_of(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


def verl(text, ability, data_source, gold):
    prompt = [{"role": "user", "content": text}]
    return {"data_source": data_source, "prompt": prompt, "ability": ability, "reward_model": {"ground_truth": gold}}


def test_known_sources_of_code_and_questions_fetch_only_their_own_file(python, tmp_path):
    tests = json.dumps({"inputs": ["1"], "outputs": ["2"]})
    sets = ["codeforces", "codecontests", "taco", "apps"]
    sums = [verl("Sum", "math", "numina", "3")]
    contest = {f"{kind}_tests": {"input": ["1"], "output": ["2"]} for kind in ("public", "private", "generated")}
    merged = verl("Their words", "fact-reasoning", "nq", {"target": ["a"]}) | {"question": "nq_hotpotqa"}
    files = {
        "PRIME-RL/Eurus-2-RL-Data/train.parquet": [*sums, verl("eurus2_code", "code", "taco", tests)],
        "PRIME-RL/Eurus-2-RL-Data/validation.parquet": [*sums, *(verl(name, "code", name, tests) for name in sets)],
        "deepmind/code_contests/data/test-00000-of-00001-9c49eeff30aacaa8.parquet": [
            {"description": "codecontests_test", **contest}
        ],
        "BAAI/TACO/ALL/test-00000-of-00001.parquet": [{"question": "taco_test", "input_output": tests}],
        "codeparrot/apps/test.jsonl": [{"question": "apps_test", "input_output": tests}],
        "openai/openai_humaneval/openai_humaneval/test-00000-of-00001.parquet": [
            {"prompt": "def humaneval ():", "entry_point": "humaneval", "test": "def check(f): f()"}
        ],
        "google-research-datasets/mbpp/full/test-00000-of-00001.parquet": [{"text": "mbpp", "test_list": ["f()"]}],
        "PeterJinGo/nq_hotpotqa_train/train.parquet": [merged],
    }
    for split, names in (("test", "nq triviaqa popqa bamboogle"), ("dev", "hotpotqa 2wikimultihopqa musique")):
        for name in names.split():
            files[f"RUC-NLPIR/FlashRAG_datasets/{name}/{split}.jsonl"] = [{"question": name, "golden_answers": ["a"]}]
    for path, rows in files.items():
        python.files[f"/datasets/{path}"] = json.dumps(*rows).encode() if path.endswith("l") else parquet_of(rows)
    python.files["/datasets/deepmind/code_contests/data/train-00000-of-00039.parquet"] = b"not needed"
    code = """
from ripo_jax.tasks import catalogue, sources
for name, known in catalogue.KNOWN.items():
    if known.task in ("code", "search"):
        [ours], [own] = (sources.load(name, sources.RowFormat(task=task)).problems for task in (known.task, "my.py:f"))
        print(name, name in ours.prompt.split(), bool(ours.answer), ours == own)
"""
    result = python("-c", code)
    assert [line.split()[1:] for line in result.stdout.splitlines()] == [["True"] * 3] * 18, result.stderr
    assert len(list(tmp_path.glob("datasets--*/snapshots/**/*.*"))) == len(files)


def test_a_data_set_that_was_never_fetched_is_explained_offline(tmp_path, monkeypatch):
    assert huggingface_hub.is_offline_mode()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="^Could not list the data set HuggingFaceH4/aime_2024"):
        sources.load("aime24")


def test_a_recipe_whose_model_the_hub_lacks_says_so(python, tmp_path):
    result = python(needs.ROOT / "main.py", f"--config={needs.ROOT / 'configs/ripo_qwen.py'}")
    assert result.returncode == 1 and len(result.stderr.splitlines()) <= 3
    assert (
        "model.path=Qwen/Qwen3-1.7B-Base is not a folder, and the Hugging Face Hub did not supply it" in result.stderr
    )
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_run_goes_on_with_the_revision_of_its_data_and_with_a_copy_of_its_model(
    python, settings, model_dir, tmp_path
):
    keys = {"model__path": "me/tiny", "task__train": "hf:me/sums", "task__eval": "hf:me/sums:test", "eval__samples": 1}
    for name in ("train-0", "train-1", "test-0"):
        python.files[f"/datasets/me/sums/data/{name}.jsonl"] = ROW % str(len(name) + int(name[-1])).encode()
    command = [needs.ROOT / "main.py", processes.config_flag(settings(steps=1, **keys), tmp_path), "--workdir=run"]
    assert not python(*command).returncode
    python.server.main = "b" * 40
    python.server.newer = dict.fromkeys(python.files, ROW % b"99")
    result = python(*command, "--config.steps=2", f"--config.model.path={model_dir}")
    assert not result.returncode, result.stderr
    assert json.loads((tmp_path / "run/config.json").read_text())["data_revisions"] == {"me/sums": COMMIT}
    assert len({json.loads(line)["fingerprint"] for line in (tmp_path / "run/eval.jsonl").open()}) == 1
    assert '"99"' in python(needs.ROOT / "main.py", "data", "hf:me/sums", "--json").stdout
