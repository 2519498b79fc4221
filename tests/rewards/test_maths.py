import concurrent.futures
import itertools
import json
import random
import re
import string
import time
import typing

import needs
import pyarrow.parquet
import pytest

from ripo_jax.core.problem import MAX_RESPONSE, AnswerFormat, Problem
from ripo_jax.rewards import maths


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
        ("boxed", r"$\boxed{1}$ and $\boxed{2}$", "2, 1", 1),
        ("boxed", r"\boxed{} \boxed{2} \boxed{2}", "2", 1),
        ("boxed", "\\boxed{1}\n\n\\boxed{2}", "2", 1),
        ("boxed", r"\boxed{\boxed{2}}", "2", 1),
        ("answer_line", r"Answer: it is $\boxed{34}$ apples", "34", 1),
        ("answer_line", r"Answer: 33 or $\boxed{34}$", "34", 0),
        ("answer_line", r"Answer: $$34$$ or 35", "34", 0),
        ("answer_line", r"Answer: 33 and $\boxed{34}$", "34", 0),
        ("answer_line", r"Answer: $\boxed{34}$, maybe 35", "34", 0),
        ("answer_line", r"Answer: it is $\boxed{7{,}250}$", "7250", 1),
        ("answer_line", r"Answer: they are $\boxed{\frac{1}{2}, 3}$", "3, 0.5", 1),
        ("answer_line", r"Answer: so $\boxed{1 \text{ or } 2}$", "1, 2", 1),
        ("answer_line", "Answer: **C**. iron", "C", 1),
        ("answer_line", "Answer: $18.", "18 dollars", 1),
        ("answer_line", "Answer: 7 p.m.", "19:00", 1),
        ("answer_line", "Answer: 0.333...", "1/3", 1),
        ("answer_line", r"Answer: -\boxed{12}", "12", 0),
        ("answer_line", r"Answer: -\boxed{12}", "-12", 1),
        ("answer_line", r"Answer: not \boxed{12}", "12", 0),
        ("answer_line", r"Answer: it cannot be \boxed{12}", "12", 0),
        ("answer_line", r"Answer: half of \boxed{12}", "12", 0),
        ("answer_line", r"Answer: \boxed{12} is wrong", "12", 0),
        ("answer_line", r"Answer: \boxed{12}. No, 13.", "12", 0),
        ("answer_line", r"Answer: \boxed{2} million", "2", 0),
        ("answer_line", r"Answer: \boxed{2} million", "2000000", 1),
        ("answer_line", r"Answer: $$2$$ million", "2", 0),
        ("answer_line", r"Answer: $\boxed{2}\pi$", "2", 0),
        ("answer_line", r"Answer: $y = \boxed{3}$", "x = 3", 0),
        ("answer_line", r"Answer: $12 + 30 = \boxed{42}$.", "42", 1),
        ("answer_line", r"**Answer: She makes \$\(\boxed{18}\) every day.**", "18", 1),
        ("answer_line", r"Answer: The final answer is $\boxed{18}$. I hope it is correct.", "18", 1),
        ("answer_line", r"Answer: $\boxed{C}$ is the answer.", "C", 1),
    ],
)
def test_the_maths_reward(answer_format, response, gold, reward):
    assert maths.grade(response, Problem([], gold, answer_format)) == reward


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"It is $1{,}234{,}567$.", "1234567", "567"),
        ("It is 7\u202f250.", "7250", "250"),
        ("They are 1, 2, 250.", "250", "2250"),
        ("So 24 cm² in all.", "24", "2"),
        (r"So $9.8 \text{ m s}^{-2}$.", "9.8", "-2"),
        ("So 5 is x_1.", "5", "1"),
        ("It is 3¼ cups.", "3.25", "3"),
        (r"It is $2\frac{1}{2}$.", "2.5", "0.5"),
        (r"It is $3\sqrt{2}$.", r"\sqrt{18}", "2"),
        (r"It is $\frac{\pi}{3}$.", r"\pi/3", "3"),
        (r"It is $\frac{\sqrt{3}}{2}$.", r"\sqrt{3}/2", "2"),
        (r"It is $2\pi$.", r"2\pi", "2"),
        (r"It is $0.\overline{3}$.", "1/3", "3"),
        ("It is 4.5e3.", "4500", "3"),
        (r"It is $3 \times 10^{8}$ m/s.", "3e8", "10^8"),
        ("It is 3².", "9", "3"),
        ("It is 2 million.", "2000000", "2"),
        ("It is 0.35%.", "0.0035", r"35\%"),
        ("At 7:30 p.m.", "19:30", "30"),
        ("On 2024-03-05.", "March 5, 2024", "5"),
        ("It is 52_8.", "52_8", "8"),
        ("A loss: -€7", "-7", "7"),
        ("It is 1/2 or 0.5", "0.5", "2"),
        (r"So \boxed{5t}.", "5t", "5"),
        ("So 5x.", "5x", "5"),
        ("It is 2 Million.", "2000000", "2"),
        (r"It is $2\text{ million}$.", "2000000", "2"),
        ("It is 2 hundred.", "200", "2"),
        ("It is 2万", "20000", "2"),
        ("It is 3 dozen.", "36", "3"),
        ("It is negative 5.", "-5", "5"),
        ("It is 500%.", "500", "5"),
        (r"It is $\pi/3$.", r"\frac{\pi}{3}", "3"),
        ("It is sqrt(2).", r"\sqrt2", "2"),
        ("It is 2**10.", "1024", "10"),
        ("It is 7 250.", "7250", "250"),
        ("It is 3 and 1/2.", "3.5", "0.5"),
        (r"It is $2 + \sqrt{3}$.", r"\sqrt3+2", r"\sqrt3"),
    ],
)
def test_the_last_number_is_read_whole(response, right, wrong):
    assert [maths.grade(response, Problem([], gold, "last_number")) for gold in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "ending",
    ["$5k", "$5M", "$5m", "1,5", "3 / 5", "x/5", "12 + 5", "12 - 5", "3*5", r"3 \times 5", "x-5", "5 + x", "ln(5)"]
    + ["minus 5", "± 5", "5 hundredths", "5 and a half", "5 squared", "1.2.5", "the square root of 5"],
)
def test_a_last_number_that_is_part_of_a_value_earns_nothing(ending):
    assert maths.grade(f"It is {ending}.", Problem([], "5", "last_number")) == 0


@pytest.mark.parametrize(
    "ending",
    ["10-5=5", "2 + 3 = $5.", "<<2+3=5>>5 apples", "**5**.", "Step 2: **5**", "2\n- 5", "2\n* 5", "Total - 5", "(5)"]
    + ["5km", "5g", "5 kids", "$5/h", "a 5-day trip", "#### 5", "after 3, 5", "5%", "5th"],
)
def test_an_ordinary_last_number_is_read(ending):
    assert maths.grade(f"So {ending}", Problem([], "5", "last_number")) == 1


def cases():
    for line in (needs.ROOT / "tests/data/maths_cases.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            gold, right, wrong = re.split(" +[✓✗] *", line)
            yield pytest.param(gold, *([*filter(None, answers.split(" ¦ "))] for answers in (right, wrong)), id=gold)


@pytest.mark.parametrize(("gold", "right", "wrong"), list(cases()))
def test_each_kind_of_gold_has_its_rule(gold, right, wrong):
    for answer_format, form in [("boxed", "So $\\boxed{%s}$."), ("answer_line", "So.\nAnswer: %s")]:
        problem = Problem([], gold, answer_format)
        taken = [answer for answer in (gold, *right, *wrong) if maths.grade(form % answer, problem)]
        assert taken == [gold, *right]


@pytest.mark.parametrize("joint", [" or ", ", or maybe ", r" \text{ or } ", r"\quad\text{OR}\quad ", "或", "$ or $"])
def test_a_hedge_earns_nothing_in_any_format(joint):
    forms = [("boxed", "\\boxed{3%s4}"), ("boxed", "\\boxed{3}%s\\boxed{4}"), ("answer_line", "Answer: 3%s4")]
    forms += [("last_number", "It is 3%s4."), ("last_number", "\\boxed{3%s4}")]
    for (answer_format, form), gold in itertools.product(forms, ["3", "4", "7", "12"]):
        assert maths.grade(form % joint, Problem([], gold, answer_format)) == 0, (form, gold)


def accepted(prompt, gold, answers):
    problem = Problem([{"role": "user", "content": prompt}], gold)
    return [answer for answer in answers if maths.grade(f"\\boxed{{{answer}}}", problem)]


@pytest.mark.parametrize(
    "prompt",
    ["Sort 3, 1, 2.", "In ascending order?", "Reverse the list.", "Arrange all roots in order.", "Rank all of them."]
    + ["Order the solutions from small to large.", "Give the roots in numerical order.", "Ordena: 3, 1, 2"]
    + ["Solve for a, b and c, respectively.", "Find the first three terms of the sequence.", "Find f(0), f(4), f(9)."]
    + ["Put all of 3, 1 and 2 right."],
)
def test_a_list_has_an_order_under_most_prompts(prompt):
    assert accepted(prompt, "1, 2, 3", ["1,2,3", "[1, 2, 3]", "3, 1, 2"]) == ["1,2,3", "[1, 2, 3]"]


@pytest.mark.parametrize(
    "prompt",
    ["", "Find all roots.", "Solve x^3 + 11x = 6x^2 + 6.", "List them in any order.", "For what values of $k$ is it 0?"]
    + ["D and E are on AB and AC, respectively. Find all possible lengths.", "Which n work, in order to win?"],
)
def test_a_list_has_no_order_if_the_prompt_asks_for_a_set(prompt):
    assert accepted(prompt, "1, 2, 3", ["3, 1, 2", "3, 1"]) == ["3, 1, 2"]


@pytest.mark.parametrize(
    "prompt",
    [
        "How many?\nA. 10\nB. 20\nC. 30\nD. 40",
        "How many?\n(a) 10\n(b) 20\n(c) 30\n(d) 40\n\nBox the letter.",
        "How many? A) 10, B) 20, C) 30, D) 40 Let's think step by step.",
        r"How many? $\textbf{(A)}\ 10 \qquad \textbf{(B)}\ 20 \qquad \textbf{(C)}\ 30 \qquad \textbf{(D)}\ 40$",
    ],
)
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("B", ["B", "B. 20", "(B) 20.0", "b", r"\text{(b)}"], ["B. 30", "B. 20 or 30", "B. iron", "c", "C. 20", "b+1"]),
        ("d", ["D", "D. 40", r"\text{(d) 40}"], ["C", "D. 4"]),
        ("20", ["20", "B. 20"], ["C. 20", "C. 30"]),
        ("A, C", ["C, A", "AC", r"\text{C and A}"], ["A", "A, B, C", "A, A, C", "A or C"]),
        ("A, B, C, D", ["A, B, C, D"], ["B, A, C, D"]),
    ],
)
def test_the_options_of_a_prompt(prompt, gold, right, wrong):
    assert accepted(prompt, gold, right + wrong) == right


def test_letters_keep_their_order_and_case_where_those_may_be_the_answer():
    assert not accepted("Rank the best two.\nA. Iron\nB. Gold\nC. Tin", "A, C", ["C, A"])
    assert not accepted("Which side is longest?\nA. c\nB. a\nC. b", "c", ["C"])


def test_an_option_that_names_other_letters_must_be_the_prompts_own():
    problem = Problem([{"role": "user", "content": "Which?\nA. Iron\nB. Gold\nC. Both A and B"}], "C")
    answers = [r"\text{C. Both A and B}", "(C) Both A and B", "C. Or A and B", "A. Iron B. Gold C. Both A and B"]
    assert [maths.grade(f"\\boxed{{{answer}}}", problem) for answer in answers] == [1, 1, 0, 0]


def test_the_answers_that_users_bring():
    for row in map(json.loads, (needs.ROOT / "tests/data/field/grading.jsonl").read_text().splitlines()):
        if row["kind"] not in ("list as JSON text", "worked solution"):  # golds that a source's reader rewrites
            assert maths.grade(row["response"], Problem([], row["answer"], row["answer_format"])) == row["expected"], (
                row
            )


def altered(gold, rng):
    """Answers that differ from the gold in one digit, sign, base, variable, order or left side, and so in value."""
    if digits := [*re.finditer(r"\d", gold)]:
        place = rng.choice(digits).start()
        yield gold[:place] + rng.choice([d for d in "23456789" if d != gold[place]]) + gold[place + 1 :]
    if re.fullmatch(r"-?[\d.]*[1-9][\d.]*|-?\\frac\{\d+\}\{\d+\}", gold):
        yield gold[1:] if gold.startswith("-") else f"-{gold}"
        yield gold + rng.choice(string.ascii_letters)
    if "+" in gold[1:] and "e+" not in gold:
        yield "-".join(gold.rsplit("+", 1))
    if based := re.fullmatch(r"(\d+)_\{?(\d)\}?", gold):
        yield f"{based[1]}_{{{int(based[2]) + 1}}}"
    if variables := [*re.finditer(r"(?<![A-Za-z\\])[A-Za-df-z](?![A-Za-z])", gold)]:
        letter = rng.choice(variables)
        for other in ("w" if letter[0] != "w" else "q", letter[0].swapcase()):
            yield gold[: letter.start()] + other + gold[letter.end() :]
    if (items := re.fullmatch(r"\(([^(),]+), ?([^(),]+)(,[^()]*)?\)", gold)) and items[1] != items[2]:
        yield f"({items[2]},{items[1]}{items[3] or ''})"
    if gold.count("=") == 1 and "," not in gold:
        left, right = gold.split("=")
        yield from (f"{other}={right}" for other in ("q", "q-w", "qw", r"\sin q"))
        if re.search(r"[-+^]|\\frac", left):  # an equation, and no named value
            yield right
    if word := re.fullmatch(r"\\text\{([A-Za-z]{3,})\}", gold):
        yield word[1][::-1]


@pytest.mark.parametrize("name", ["math", "minerva", "olympiad_bench"])
@pytest.mark.parametrize("sample", [30, pytest.param(None, marks=pytest.mark.slow, id="all")])
def test_a_real_gold_that_is_altered_earns_nothing(name, sample):
    rng = random.Random(0)
    rows = pyarrow.parquet.read_table(needs.shared(f"data/math/eval/{name}.parquet"))["reward_model"].to_pylist()
    golds = sorted({gold if isinstance(gold := row["ground_truth"], str) else gold[0] for row in rows})
    pairs = [(gold, answer) for gold in golds for answer in altered(gold.replace("$", "").strip(), rng)]
    pairs = rng.sample(pairs, sample or len(pairs))
    assert [pair for pair in pairs if maths.grade(f"\\boxed{{{pair[1]}}}", Problem([], pair[0]))] == []


@pytest.mark.parametrize(
    "piece", ["1", "1,", "1 ", " ", "{", "\\", "\\boxed{", "\\boxed{1}", "\\frac{", "\\frac{{}", "^{", "answer ", "1/"]
)
def test_a_very_long_response_is_graded_quickly(piece):
    flood = piece * (MAX_RESPONSE // len(piece) // 4)
    start = time.process_time()
    for answer_format in typing.get_args(AnswerFormat):
        assert not maths.grade(f"Answer: \\boxed{{{flood}}}", Problem([], "2", answer_format))
    assert time.process_time() - start < 5  # a search of quadratic time would take minutes


@pytest.mark.parametrize(
    "piece", [r"\alpha", r"\sin\alpha", "a_1", "A ", "ab ", "1 ", "1-", "A-", '"a", ', "(A) ", "= "]
)
def test_no_pattern_takes_exponential_time(piece):
    text, start = piece * 40, time.process_time()
    for answer_format in typing.get_args(AnswerFormat):
        problem = Problem([{"role": "user", "content": text}], "3", answer_format)
        assert not maths.grade(f"Answer: {text}? \\boxed{{{text}+1=2}} {text}", problem)
    assert time.process_time() - start < 5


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
    assert len(agreed) == 539 + 930 and sum(agreed) >= 1467


@pytest.mark.slow
def test_answers_that_are_hard_to_verify():
    rows = json.loads(needs.shared("data/grading/hardverify_math.json").read_text())
    right, wrong = (
        sum(bool(maths.grade(f"\\boxed{{{row[column]}}}", Problem([], row["ground_truth"]))) for row in rows)
        for column in ("fn_output", "tn_output")
    )
    assert right >= 160 and wrong <= 1
