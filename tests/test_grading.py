import os
import sys

import pytest

from ripo_jax.errors import UserError
from ripo_jax.tasks import maths
from ripo_jax.tasks.grading import Grade, Grader, Reward
from ripo_jax.tasks.problem import Problem

OWN = """
import os

def reward(response, problem):
    return {
        "ok": lambda: len(problem.prompt) + problem.extra["bonus"],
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


def test_an_answer_can_be_required_to_follow_the_thinking():
    grades = [maths.grade(text, Problem([], "2"), require_think=True) for text in (r"\boxed{2}", r"</think>\boxed{2}")]
    assert grades == [None, 1]


def test_a_tower_of_powers_is_stopped_and_later_answers_are_graded():
    with Grader(Reward(timeout_s=3), 1) as grader:
        responses = [r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{4/2}", "2"]
        grades = [grader.submit(response, Problem([], "2")) for response in responses]
        assert [grade.result()[:2] for grade in grades] == [(0, "timeout"), (1, "graded"), (0, "no_answer")]


def test_failures_of_an_own_reward_are_told_apart_from_wrong_answers(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    problem = Problem([{"role": "user", "content": "abc"}], "", extra={"bonus": 0.5})
    failures = {"raises": "ZeroDivisionError", "nan": "nan", "none": "NoneType", "exits": "status 3"}
    with Grader(Reward(f"{tmp_path}/own.py:reward", memory_gb=1), 1) as grader:
        for response, detail in (failures | ({"greedy": "MemoryError"} if sys.platform == "linux" else {})).items():
            grade = grader.submit(response, problem).result()
            assert grade[:2] == (0, "error") and detail in grade.detail
        assert grader.submit("ok", problem).result() == Grade(3.5)
        pid = int(grader.submit("pid", problem).result().reward)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "must be math or"),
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
