"""The maths reward. It decides what kind of answer the gold is, and then compares by that kind's rule."""

from ripo_jax.core.problem import Problem
from ripo_jax.rewards import extraction, notation
from ripo_jax.rewards.maths import choices, formulas, moments, numerals, order, structures, words

MAX_ANSWER = 2000  # characters. A longer answer or gold is compared as text, which bounds the work of every rule.

# Each reads an answer of its kind into a value that `==` compares, and gives None for any other.
_READERS = (moments.date, moments.time_of_day)


def grade(response: str, problem: Problem) -> float | None:
    """1 for a right answer, 0 for a wrong one, and None if the response has none to read."""
    answer = extraction.final_answer(response.rpartition("</think>")[2], problem.answer_format)
    if not answer:
        return None
    golds = [problem.answer] if isinstance(problem.answer, str) else problem.answer
    if any(gold.split() == answer.split() for gold in golds):
        return 1.0
    if len(answer) > MAX_ANSWER:
        return 0.0
    prompt = "\n".join(str(message["content"]) for message in problem.messages if message["role"] == "user")
    golds = [notation.tidy(gold) for gold in golds if len(gold) <= MAX_ANSWER]
    return float(any(_answers(prompt, gold, notation.tidy(answer)) for gold in golds))


def _answers(prompt: str, gold: str, answer: str) -> bool:
    """The two things that only the prompt can tell: what the options are, and whether a list has an order."""
    if gold == answer:
        return bool(gold)
    if options := choices.listed([line for line in prompt.splitlines() if len(line) <= MAX_ANSWER]):
        wanted = choices.read_gold(choices.with_capital(gold, options))
        given = choices.read(choices.with_capital(answer, options))
        if given and given.letter in options and (wanted or given.option):
            if given.option and not any(_is_option(option, given.option) for option in options[given.letter]):
                return False
            return wanted.letter == given.letter if wanted else _equal(gold, given.option)
        letters = choices.several(gold, options)
        if 1 < len(letters) < len(options) and letters == sorted({*letters}) and not order.is_asked_for(prompt):
            return letters == sorted(choices.several(answer, options))
    if (in_order := structures.as_tuple(gold)) != gold and not words.is_text(gold) and order.counts(prompt, gold):
        gold = in_order
    return _equal(gold, answer)


def _equal(gold: str, answer: str) -> bool:
    if not gold or not answer or gold == answer:
        return bool(gold) and gold == answer
    if choice := choices.read_gold(gold):
        return _chosen(choice, answer)
    if option := choices.after_label(answer):
        return _equal(gold, option)
    for read in _READERS:
        if (value := read(gold)) is not None:
            return value == read(answer)
    if numeral := numerals.read(gold):
        return numerals.equal(numeral, answer)
    if words.is_text(gold):
        return words.equal(gold, answer)
    return moments.date(answer) is None and structures.equal(gold, answer)


def _chosen(gold: choices.Choice, answer: str) -> bool:
    """The letter decides. If the gold has its option's text, that will do alone, and must not be contradicted."""
    if not (given := choices.read(answer)):
        return _equal(gold.option, answer)
    if gold.letter != given.letter or not given.option:
        return gold.letter == given.letter
    return _is_option(gold.option, given.option) if gold.option else choices.is_firm(given)


def _is_option(option: str, text: str) -> bool:
    """Whether the text after a label is that option. It may stand after a dash or in brackets, and in other case."""
    text = text.removeprefix("- ")
    quoted = [notation.plain(one).strip("() .") for one in (option, text)]
    is_same_words = quoted[0].lower() == quoted[1].lower() and any(map(formulas.is_word, quoted[0].split()))
    return quoted[0] == quoted[1] or is_same_words or _equal(option, text)
