"""Two real hosts, and a retrieval server that notices when it has two requests at once."""

import http.server
import json
import threading
import time

import processes
import pytest

# The model's turns are scripted. Host 0 has two answers that search and host 1 has five, and then one that fails.
HOST = """
import types, jax
from ripo_jax import config
from ripo_jax.cluster import hosts, joining
from ripo_jax.core.errors import UserError
from ripo_jax.environments import world
from ripo_jax.rollout import episode_kinds
from ripo_jax.sampler import drafts

joining.join("127.0.0.1:{port}", 2, {host})
letters = types.SimpleNamespace(stop_ids=[], decode=lambda tokens: bytes(tokens).decode())
letters.encode = letters.encode_continuation = letters.encode_plain = lambda text: list(text.encode())
settings = config.Config(
    task=config.Task(reward="search", workers=1), tool=config.ToolUse("search"), search=config.Search(url="{url}")
)

def search(outside, queries):
    turns = episode_kinds.for_world(outside, letters)
    answers = [drafts.Draft(drafts.SharedPrompt([0]), 0, 500) for _ in queries]
    hosts.gather(lambda: None)
    for draft, query in zip(answers, queries):
        turns.begin(draft, None)
        tokens = letters.encode(f"<search>{{query}}</search>")
        draft.append(tokens, [0] * len(tokens), [0] * len(tokens))
        assert turns.advance(draft, len(tokens)) == "parked"
    while any(hosts.gather(lambda: bool(turns.pending))):
        turns.unparked(wait=True)
    return [letters.decode(draft.tokens) for draft in answers]

with world.opened(settings) as outside:
    queries = [f"{host}.{{i}}" for i in range(2 + 3 * {host})]
    for query, text in zip(queries, search(outside, queries), strict=True):
        assert f"(Title: {{query}})" in text, text
    try:
        hosts.gather(lambda: search(outside, ["refused"] * {host}))
    except UserError as error:
        print(error)
"""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server, queries = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))["queries"]
        if server.index.acquire(blocking=False):
            time.sleep(0.3)
            server.index.release()
        else:
            server.overlaps += 1
        server.batches.append(queries)
        body = json.dumps({"result": [[{"contents": query}] for query in queries]}).encode()
        self.send_response(422 if "refused" in queries else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.index, server.overlaps, server.batches = threading.Lock(), 0, []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def test_two_hosts_have_one_request_in_flight_and_fail_together(server, tmp_path):
    how = {"port": processes.free_port(), "url": f"http://127.0.0.1:{server.server_port}"}
    with (
        processes.Process(tmp_path, [], 1, HOST.format(host=0, **how)) as first,
        processes.Process(tmp_path, [], 1, HOST.format(host=1, **how)) as second,
    ):
        outputs = [first.ends_with(0), second.ends_with(0)]
    assert server.overlaps == 0 and server.batches.count(["capital of France"]) == 1
    assert all("status 422" in output for output in outputs)
