import concurrent.futures
import contextlib
import json
import os
import shutil
import subprocess
import sys

import needs
import processes
import psutil
import pytest

from ripo_jax.errors import UserError
from ripo_jax.tasks import maths
from ripo_jax.tasks.grading import Grade, Grader, Reward
from ripo_jax.tasks.problem import MAX_RESPONSE, Problem

OWN = """
import os, subprocess, sys

def busy():
    child = subprocess.Popen(["sleep", "600"])
    print(os.getpid(), child.pid, file=sys.stderr, flush=True)
    return sum(range(10**15))  # holds the interpreter

def reward(response, problem):
    return {
        "ok": lambda: len(problem.prompt) + problem.extra["bonus"],
        "busy": busy,
        "quits": lambda: sys.exit(4),
        "pid": os.getpid,
        "raises": lambda: 1 / 0,
        "nan": lambda: float("nan"),
        "none": lambda: None,
        "exits": lambda: os._exit(3),
        "greedy": lambda: len(bytearray(2**31)),
    }[response]()
"""


@pytest.mark.parametrize(
    ("answer_format", "response", "gold", "reward"),
    [
        ("boxed", r"So \boxed{0.5}.", "1/2", 1),
        ("boxed", r"\boxed{\frac{\sqrt{8}}{2}}", r"\sqrt{2}", 1),
        ("boxed", r"\boxed{\{2, 1\}}", r"$\{1,2\}$", 1),
        ("boxed", r"\boxed{4}", ["3", "4"], 1),
        ("boxed", r"\boxed{1} \boxed{2} \boxed{3}", "2", 0),
        ("boxed", r"\boxed{1}, no: \boxed{2}", "2", 1),
        ("boxed", r"\boxed{1 or 2}", "2", 0),
        ("boxed", r"\boxed{1 \text{ or } 2}", "2", 0),
        ("boxed", r"\boxed{2 \text{ or } 1}", r"\frac{1}{1}", 0),
        ("boxed", r"\boxed{x + y = 0}", "x - 2y = 0", 0),
        ("boxed", r"\boxed{}", "2", None),
        ("boxed", r"\boxed{2} \boxed{2", "2", None),
        ("boxed", "It is 2.", "2", None),
        ("boxed", r"<think>\boxed{2}</think> I give up.", "2", None),
        ("answer_line", "Answer: 3\nNo.\n**Answer:** $34$.\n", "34", 1),
        ("answer_line", "Final answer:\n\\(\\boxed{-34}\\)", "-34", 1),
        ("answer_line", "Answer: 33 or 34", "34", 0),
        ("answer_line", "Answer: 35\nThough 34 is near.", "34", 0),
        ("answer_line", r"\boxed{34}", "34", None),
        ("last_number", "12 + 30 = 42.", "42", 1),
        ("last_number", "It costs $1,234.50", "1234.5", 1),
        ("last_number", "It is -7", "7", 0),
        ("last_number", "pages 3-7", "7", 1),
        ("last_number", "42, or 43", "42", 0),
        ("answer_line", "### Final Answer:\nAnswer: 34<|im_end|>", "34", 1),
        ("answer_line", "Answer:\n$$\n34\n$$\nSo 35 is wrong.", "34", 1),
        ("answer_line", "Answer:\n\\[\n\\boxed{34}\n\\]", "34", 1),
        ("answer_line", r"\boxed{\text{Answer: } 34}", "34", 1),
        ("answer_line", "Answer: 34} 35 36", "34", None),
        ("answer_line", "Answer: 30 4", "34", 0),
        ("boxed", r"\boxed{\frac12 \text{ or 2}}", r"\frac{1}{2}", 0),
        ("boxed", r"\boxed{1000 \text{ or 2000}}", "1,000", 0),
        ("boxed", r"\boxed{34 \text{, 35, 36}}", "34", 0),
        ("boxed", r"\boxed{34 \text{ cm}^2}", "34", 1),
        ("boxed", r"\boxed{1 \text{ or } 2}", "1, 2", 1),
        ("boxed", r"\boxed{12\,345}", "12345", 1),
        ("boxed", r"\boxed{12\,345}", "357", 0),
        ("boxed", r"\boxed{0.0000002}", "0.0000001", 0),
        ("boxed", r"\boxed{\frac{1}{2^{98}}}", r"\frac{1}{2^{99}}", 0),
        ("boxed", r"\boxed{0.00001}", "1e-5", 1),
        ("boxed", r"\boxed{4.5\times10^{33}}", "4.5e33", 1),
        ("boxed", r"\boxed{4.5e33 \text{ erg}}", r"4.5 \times 10^{33}", 1),
        ("boxed", r"\boxed{4.5\times10^{32}}", "4.5e33", 0),
        ("boxed", r"\boxed{-1 + 2e}", "2e-1", 1),
        ("boxed", r"\boxed{0.2}", "2e-1", 1),
        ("boxed", r"\boxed{e - 5}", "1e-5", 0),
        ("boxed", r"\boxed{3.8e-10}", "3.89e-10", 0),
        ("boxed", r"\boxed{x = 0.0000002}", "0.0000003", 0),
        ("boxed", r"\boxed{(1, 0.0000002)}", "(1, 0.0000003)", 0),
        ("boxed", r"\boxed{0}", "0.0000003", 0),
        ("boxed", r"\boxed{(1 + \sqrt{2})^2 - 3 - 2\sqrt{2}}", "0.0", 1),
        ("boxed", r"\boxed{1 < t \leqslant 2}", "(1, 2]", 1),
        ("boxed", r"\boxed{1 < t < 2}", "(1, 2]", 0),
        ("boxed", r"\boxed{(0, \infty)}", r"\{y \mid y > 0\}", 1),
        ("boxed", r"\boxed{2π}", r"2\pi", 1),
        ("boxed", r"\boxed{3^{\text{rd}}}", "3", 1),
        ("boxed", r"\boxed{5 \text{ cm}, 6 \text{ cm}}", "5", 0),
        ("boxed", r"\boxed{5 \text{ cats and } 6 \text{ dogs}}", "5", 0),
        ("boxed", r"\boxed{5 \text{ cats and } 6 \text{ dogs}}", "5, 6", 1),
        ("boxed", r"\boxed{5, 6}", "5", 0),
        ("last_number", "It is −7", "-7", 1),
        ("last_number", "a loss, so -$7", "-7", 1),
        ("last_number", r"\frac{1}{2}", "0.5", 1),
        ("last_number", "3^2", "2", 0),
        ("last_number", "It is...42", "42", 1),
        ("last_number", "It is .5", "1/2", 1),
        ("last_number", "none", "42", None),
    ],
)
def test_the_maths_reward(answer_format, response, gold, reward):
    assert maths.grade(response, Problem([], gold, answer_format)) == reward


def test_the_maths_reward_works_off_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        grades = thread.map(maths.grade, [r"\boxed{\sqrt{25}/5}", r"\boxed{\sqrt{25}}"], [Problem([], "1")] * 2)
        assert list(grades) == [1, 0]


def test_agreement_with_the_labels_of_real_responses():
    agreed = []
    for row in map(json.loads, needs.shared("data/grading/pairs.jsonl").read_text().splitlines()):
        if (boxed := "\\boxed" in row["response"]) or row["source"] == "gsm8k":
            reward = maths.grade(row["response"], Problem([], row["gold"], "boxed" if boxed else "last_number"))
            agreed.append(bool(reward) == row["correct"])
    assert len(agreed) == 539 + 930 and sum(agreed) >= 0.995 * len(agreed)


@pytest.mark.slow
def test_answers_that_are_hard_to_verify():
    rows = json.loads(needs.shared("data/grading/hardverify_math.json").read_text())
    right, wrong = (
        sum(bool(maths.grade(f"\\boxed{{{row[column]}}}", Problem([], row["ground_truth"]))) for row in rows)
        for column in ("fn_output", "tn_output")
    )
    assert right >= 153 and wrong <= 3


def test_an_answer_can_be_required_to_follow_the_thinking():
    with Grader(Reward("math", require_think=True), 1) as grader:
        texts = (r"\boxed{2}", r"</think>\boxed{2}", r"\boxed{2}</think>\boxed{3}")
        grades = [grader.submit(text, Problem([], "2")).result()[:2] for text in texts]
    assert grades == [(0, "no_answer"), (1, "graded"), (0, "graded")]


WRAPPED = """
import functools

def score(source, text, gold, extra):
    return len(text)

@functools.wraps(score)
def reward(response, problem):
    return score("", response, problem.answer, {})
"""


@pytest.mark.parametrize(("require_think", "lengths"), [(False, [11, 13]), (True, [0, 1])])
def test_an_own_reward_reads_what_follows_the_thinking_if_asked_and_may_wrap_another(require_think, lengths, tmp_path):
    (tmp_path / "own.py").write_text(WRAPPED)
    texts = ("no thinking", "some</think>2")
    with Grader(Reward(f"{tmp_path}/own.py:reward", require_think), 1) as grader:
        assert [grader.submit(text, Problem([], "2")).result()[0] for text in texts] == lengths


def test_a_tower_of_powers_is_stopped_and_later_answers_are_graded():
    with Grader(Reward(timeout_s=3), 1) as grader:
        responses = [r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{4/2}", "2"]
        grades = [grader.submit(response, Problem([], "2")) for response in responses]
        assert [grade.result()[:2] for grade in grades] == [(0, "timeout"), (1, "graded"), (0, "no_answer")]


@pytest.mark.slow
def test_off_the_main_thread_the_scores_and_the_time_limit_are_the_same():
    responses = [r"\boxed{4/2}", r"\boxed{3}", r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{\sqrt{4}}"]

    def grade():
        with Grader(Reward(timeout_s=3), 1) as grader:
            return [grader.submit(response, Problem([], "2")).result(120)[:2] for response in responses]

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade).result() == [(1, "graded"), (0, "graded"), (0, "timeout"), (1, "graded")]


def test_failures_of_an_own_reward_are_told_apart_from_wrong_answers(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    problem = Problem([{"role": "user", "content": "abc"}], "", extra={"bonus": 0.5})
    failures = {"raises": "ZeroDivisionError", "nan": "nan", "exits": "status 3"}
    failures |= {"quits": "SystemExit: 4", "x" * (MAX_RESPONSE + 1): "the limit is 1,000,000"}
    with Grader(Reward(f"{tmp_path}/own.py:reward", memory_gb=1), 1) as grader:
        for response, detail in (failures | ({"greedy": "MemoryError"} if sys.platform == "linux" else {})).items():
            grade = grader.submit(response, problem).result()
            assert grade[:2] == (0, "error") and detail in grade.detail
        assert grader.submit("ok", problem).result() == Grade(3.5)
        assert grader.submit("none", problem).result().status == "left_out"
        pid = int(grader.submit("pid", problem).result().reward)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_died_while_idle_costs_no_answer(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    with Grader(Reward(f"{tmp_path}/own.py:reward"), 1) as grader:
        worker = psutil.Process(int(grader.submit("pid", Problem([], "")).result().reward))
        worker.kill()
        processes.wait_for(lambda: ended(worker), [])
        assert grader.submit("pid", Problem([], "")).result().status == "graded"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker lives until its time limit")
def test_a_busy_worker_and_its_child_die_with_a_run_that_is_killed(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    code = "from ripo_jax.tasks.grading import *\n"
    code += f"Grader(Reward('{tmp_path}/own.py:reward', timeout_s=3600), 1).submit('busy', Problem([], '')).result()"
    with subprocess.Popen([sys.executable, "-c", code], cwd=needs.ROOT, stderr=subprocess.PIPE) as run:
        started = [psutil.Process(int(pid)) for pid in run.stderr.readline().split()]
        run.kill()
    try:
        processes.wait_for(lambda: all(map(ended, started)), [])
        assert len(started) == 2
    finally:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "must be math, code, search, countdown or"),
        ("absent.py:f", "no file absent.py"),
        ("own.py:f", "no function f"),
        ("bad.py:f", "SyntaxError"),
    ],
)
def test_a_reward_that_does_not_load_is_explained(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "bad.py").write_text("def f(:")
    with pytest.raises(UserError, match=message), Grader(Reward(name), 1) as grader:
        grader.wait_until_ready()


@pytest.mark.parametrize("faults", [1, 2])
def test_a_fault_of_the_sandbox_is_tried_again_and_then_stops_the_run(faults, tmp_path, monkeypatch):
    needs.bubblewrap()
    (fake := tmp_path / "bwrap").write_text(
        f"#!/bin/sh\nfor fault in {tmp_path}/fault*; do rm $fault 2>/dev/null && echo broken >&2 && exit 1; done\n"
        f'exec {shutil.which("bwrap")} "$@"'
    )
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with Grader(Reward("code"), 1) as grader:
        for i in range(faults):
            (tmp_path / f"fault{i}").touch()
        grade = grader.submit("print(2)", Problem([], '{"inputs": [""], "outputs": ["2"]}'))
        if faults == 1:
            assert grade.result() == Grade(1.0)
        else:
            with pytest.raises(UserError, match="in two tries: the sandbox failed: broken"):
                grade.result()
