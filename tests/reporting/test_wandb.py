"""Against a stand-in for the wandb package. Its errors and their words are those of wandb 0.32."""

import sys
import threading
import types

import pytest

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.reporting import wandb_run

WAIT = 30  # only a hung test waits this long


class Error(Exception):
    pass


class UsageError(Error):
    pass


NO_KEY = UsageError("No API key configured. Use `wandb login` to log in.")
WRONG_KEY = Error("Failed to get resume status for run a: returned error 401: {}")
OUTAGE = Error("Failed to get resume status for run a: context deadline exceeded\nwhile retrying: HTTP 503")


class Wandb:
    Error = Error
    UsageError = UsageError

    def __init__(self):
        self.failures = []
        self.deleted = set()
        self.in_use = set()
        self.steps = {}  # by id
        self.finished = []
        self.answering = threading.Event()
        self.logged = threading.Event()
        self.answering.set()

    def init(self, id, **_):
        self.answering.wait(WAIT)
        if id in self.in_use:
            raise RuntimeError(f"run ID {id} is in use")
        self.in_use.add(id)
        if self.failures:
            raise self.failures.pop()
        if id in self.deleted:
            raise Error(f"Timed out while retrying: HTTP 409: run {id} was previously created and deleted")

        def log(row):
            if self.failures:
                raise self.failures.pop()
            self.steps.setdefault(id, []).append(row["step"])
            self.logged.set()

        def finish():
            self.in_use.remove(id)
            self.finished.append(id)

        return types.SimpleNamespace(log=log, finish=finish, define_metric=lambda *_, **__: None)

    def teardown(self):
        self.in_use.clear()


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", fake := Wandb())
    monkeypatch.setattr(wandb_run, "PAUSE_SECONDS", 0.001)
    return fake


@pytest.fixture
def launch(tmp_path):
    def launch(*steps, is_new=False, run_id="a"):
        run = wandb_run.WandbRun(storage.path(tmp_path), "project", run_id, {}, is_new)
        for step in steps:
            run.log({"step": step})
        return run

    return launch


def test_a_deleted_run_goes_on_under_an_id_that_later_launches_find(wandb, launch):
    launch(1, is_new=True).close()
    for first in (2, 4):
        wandb.deleted = set(wandb.steps)
        launch(first).close()
        wandb.deleted = set()  # W&B lets a user bring a run back
        launch(first + 1).close()
    launch(1, is_new=True, run_id="other").close()
    assert list(wandb.steps.values()) == [[1], [2, 3], [4, 5], [1]] and len(wandb.finished) == 6


@pytest.mark.parametrize("failure", [NO_KEY, WRONG_KEY])
def test_only_a_new_run_is_refused_for_its_key(wandb, launch, failure, caplog):
    wandb.failures = [failure]
    with pytest.raises(UserError, match="wandb login`, or set WANDB_API_KEY"):
        launch(is_new=True)
    wandb.failures = [failure] * 10**6
    launch(7).close()
    assert "lacks the steps from 7 on" in caplog.text


@pytest.mark.parametrize("is_new", [True, False])
def test_what_an_outage_held_back_is_sent_after_it(wandb, launch, is_new):
    wandb.failures = [OUTAGE] * 3
    run = launch(1, is_new=is_new)
    assert wandb.logged.wait(WAIT)
    wandb.logged.clear()
    wandb.failures = [ConnectionResetError("Connection lost")]  # wandb's own process has died
    run.log({"step": 2})
    assert wandb.logged.wait(WAIT)
    run.close()
    assert wandb.steps == {"a": [1, 2]} and wandb.finished == ["a"]


def test_a_service_that_never_answers_holds_up_no_resume(wandb, launch, monkeypatch):
    monkeypatch.setattr(wandb_run, "PATIENCE_SECONDS", 0.001)
    wandb.answering.clear()
    launch(1, 2).close()
    assert not wandb.steps
    wandb.answering.set()
