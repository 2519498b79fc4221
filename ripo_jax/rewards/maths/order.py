"""Whether the order of a bare list counts, which only the prompt can tell."""

import re

_ANY_ORDER = re.compile(r"(?i)\bin any order\b|\border (?:does not|doesn't) matter\b")
_EXTREME = r"(?:small|low|large|big|great|high|short|long|old|young|new|early|late)(?:e?r|e?st)?|least|most|first|last"
_ASKS_FOR_ORDER = re.compile(
    rf"""(?ix) \b(?: sort(?:ed|ing)?(?!\ of) | (?:re)?arrange | reorder | rank | reversed? | backwards?
      | (?:a|de)scending | (?<!some\ )(?<!of\ )order(?!\ (?:to|for|that)\b)
      | (?:{_EXTREME})\ to\ (?:the\ )?(?:{_EXTREME})
    )\b | 排序 | 排列 | 顺序"""
)
_IMPLIES_ORDER = re.compile(r"(?i)\brespectively\b|\b(?:first|next|last) (?:\S+ )?(?:terms|numbers|values|digits)\b")
_ASKS_FOR_ALL = re.compile(r"(?i)\b(?:find|determine|compute|list|enter|give|are|for) all\b|\bpossible\b|所有")
_ASKS_FOR_SET = re.compile(
    r"""(?ix) \b(?: all | which | solve | solutions? | roots | zeroe?s | eigenvalues | factors | divisors | satisf\w+
      | such\ that | intercepts | asymptotes | points )\b | [解根]
    | \bvalue(?:s|\(s\))\ (?:of|for)\ \S+(?<!,)(?!\S|\ and)  # of x, but not of x and y"""
)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_NUMBERS = re.compile(rf"{_NUMBER.pattern}(?:[,;$ ]+(?:and [$]?)?{_NUMBER.pattern})*")


def is_asked_for(prompt: str) -> bool:
    return bool(_ASKS_FOR_ORDER.search(prompt)) and not _ANY_ORDER.search(prompt)


def counts(prompt: str, gold: str) -> bool:
    """Whether order counts. It does, unless the prompt is empty or asks for a set, such as an equation's roots."""
    if not prompt.strip() or _ANY_ORDER.search(prompt):
        return False
    if is_asked_for(prompt) or _is_shuffled_in(prompt, gold):
        return True
    if _ASKS_FOR_ALL.search(prompt):
        return False
    return bool(_IMPLIES_ORDER.search(prompt)) or not _ASKS_FOR_SET.search(prompt)


def _is_shuffled_in(prompt: str, gold: str) -> bool:
    """Whether the prompt lists the gold's numbers in another order, so that copying them would win."""
    wanted = _NUMBER.findall(gold)
    lists = (_NUMBER.findall(run) for run in _NUMBERS.findall(prompt))
    return any(one != wanted and sorted(one) == sorted(wanted) for one in lists)
