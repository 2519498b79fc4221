"""The real Hub client, against a stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import needs
import pytest

COMMIT = "a" * 40
ROW = b'{"problem": "%s", "answer": "1"}\n'


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        if path.startswith("/api/datasets/"):
            prefix = f"/{path.removeprefix('/api/').partition('/tree')[0]}/"
            names = [name.removeprefix(prefix) for name in self.server.files if name.startswith(prefix)]
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]).encode()
        else:
            body = self.server.files.get(path.replace("/resolve/main", "").replace(f"/resolve/{COMMIT}", ""), 404)
        if body is None:
            return  # the connection drops
        status, body = (body, b"") if isinstance(body, int) else (200, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 200:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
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
    threading.Thread(target=server.serve_forever, daemon=True).start()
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

    yield run
    server.shutdown()
    server.server_close()


def test_a_model_is_fetched_and_then_works_offline(python):
    code = "from ripo_jax import hub, tokenizer; f = hub.ModelFiles('me/%s')\n"
    code += "print(f.revision, tokenizer.Tokenizer(f).stop_ids)"
    assert python("-c", code % "tiny").stdout == python("-c", code % "tiny", offline="1").stdout == f"{COMMIT} (1, 2)\n"
    assert "Could not fetch generation_config.json of me/locked (HTTP 403)" in python("-c", code % "locked").stderr
    assert "Could not fetch tokenizer_config.json of me/flaky" in python("-c", code % "flaky").stderr


def test_data_sets(python):
    names = ["hf:me/sums", "hf:me/sums:test", "deepscaler", "hf:me/sums:dev"]
    result = python(
        "-c",
        f"from ripo_jax.tasks.sources import load\nfor n in {names}: print(*(p.prompt[:12] for p in load(n).problems))",
    )
    assert result.stdout.splitlines() == ["first second", "third", "fourth Let's"]
    assert "no files for the split 'dev'" in result.stderr


def test_a_recipe_whose_model_the_hub_lacks_says_so(python, tmp_path):
    result = python(needs.ROOT / "main.py", f"--config={needs.ROOT / 'configs/ripo_qwen.py'}")
    assert result.returncode == 1 and len(result.stderr.splitlines()) <= 3
    assert (
        "model.path=Qwen/Qwen3-1.7B-Base is not a folder, and the Hugging Face Hub did not supply it" in result.stderr
    )
    assert not (tmp_path / "runs").exists()
