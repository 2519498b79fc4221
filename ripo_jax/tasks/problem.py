"""One problem, as a reward function sees it."""

import dataclasses
from typing import Any, Literal

AnswerFormat = Literal["boxed", "answer_line", "last_number"]


@dataclasses.dataclass(frozen=True)
class Problem:
    messages: list[dict[str, str]]  # each with a role and a content
    answer: str | list[str]  # the gold answer, or alternatives of which any is right
    answer_format: AnswerFormat = "boxed"
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)  # the row's other columns

    @property
    def prompt(self) -> str:
        """The text of the last user turn."""
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "user")
