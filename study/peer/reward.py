"""The reward that both trainers learn from. TRL's environment imports it, so it needs only the standard library."""

import re


def ends_in(response: str, gold: str) -> float:
    """1 if the response's last run of digits is the gold."""
    return float(re.findall(r"\d+", response)[-1:] == [gold])
