"""Writes a demonstration's turns as the episode in which the model would have said them.

An episode only grows. So each turn is encoded once, as the newest, whatever a template makes of it afterwards.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ripo_jax.config import Config
from ripo_jax.core.episodes import Episode
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.environments.tool import Reply, Tool
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.models.turn_text import TurnText, thought
from ripo_jax.rollout import replies
from ripo_jax.tasks import flaws
from ripo_jax.tasks.conversations import Message


class Unplayable(Exception):
    """No episode could be like this demonstration. The argument says what it has."""


class _Span(NamedTuple):
    tokens: list[int]
    is_written: bool  # by the model, and so carries loss


@dataclasses.dataclass(frozen=True)
class Scribe:
    """Encodes the demonstrations of one run."""

    config: Config
    tokenizer: Tokenizer
    tool: Tool | None  # that of `tool.name`, whose replies stand inside an answer

    def episode(self, problem: Problem, turns: list[Message]) -> Episode:
        """`turns` follow the problem's messages. The first and the last are the assistant's."""
        turns = [self._without_end(turn) if turn["role"] == "assistant" else turn for turn in turns]
        _check(turns)
        self._check_backslashes([*problem.messages, *turns])
        system_prompt, arguments = self.config.task.system_prompt, problem.template_arguments
        self._check_roles(problem.messages, lambda marked: self.tokenizer.prompt(marked, system_prompt, arguments)[1])
        spans = list(self._spans(problem, turns))
        tokens = np.array([token for span in spans for token in span.tokens], np.int32)
        mask = np.repeat([span.is_written for span in spans], [len(span.tokens) for span in spans])
        starts = tuple((np.flatnonzero(mask[1:] & ~mask[:-1]) + 1).tolist())
        zeros = np.broadcast_to(np.float32(0), tokens.shape)  # nothing was sampled
        response = self.tokenizer.response(tokens[mask].tolist())
        return Episode(tokens, zeros, zeros, mask, True, starts, response=response, reward=0.0, status="graded")

    def _spans(self, problem: Problem, turns: list[Message]) -> Iterator[_Span]:
        writer = TurnText(self.tokenizer, problem.messages, self.config.task.system_prompt, problem.template_arguments)
        places = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
        has_called = False  # then the next turn goes on after the reply, with no cue from the template
        for place, following in itertools.pairwise([*places, len(turns)]):
            turn = turns[place]
            between = turns[place + 1 : following]
            if has_called and "tool_calls" in turn:
                raise Unplayable("calls both in tags and in tool_calls")
            text = thought(turn) + turn["content"] if has_called else writer.of(turn, place == 0)
            spans, rest = self._calls(text, has_called)
            yield from spans

            follows_reply = has_called or bool(spans)
            has_called = self._is_call(rest)
            if has_called:
                yield self._written(rest.rstrip(), follows_reply)
            else:
                end = writer.end(is_last=not between)
                yield _Span([*self._written(rest, follows_reply).tokens, end], is_written=True)
            if between:
                yield self._reply_in_turns(between) if has_called else self._seam(problem, turns[:place], between)

    def _written(self, text: str, follows_reply: bool) -> _Span:
        return _Span(self.tokenizer.encode_message(text, is_continuation=follows_reply), is_written=True)

    def _seam(self, problem: Problem, earlier: list[Message], between: list[Message]) -> _Span:
        """What the chat template puts between two of the assistant's turns. Only a run with replies limits them."""
        config = self.config
        if config.tool.functions or config.task.environment:
            limit = config.tool.reply_tokens
            between = [m | {"content": replies.shortened(m["content"], self.tokenizer, limit)} for m in between]
        before = [*problem.messages, *earlier]

        def encoded(messages: list[Message]) -> list[int]:
            return self.tokenizer.after_turn(before, messages, config.task.system_prompt, problem.template_arguments)

        self._check_roles(between, encoded)
        return _Span(encoded(between), is_written=False)

    def _without_end(self, turn: Message) -> Message:
        """Data for trainers that add no end token spells one at the end of a reply."""
        content = turn["content"] or ""
        ends = [self.tokenizer.decode([i]) for i in self.tokenizer.stop_ids]
        while end := next((end for end in ends if end.strip() and content.rstrip().endswith(end)), None):
            content = content.rstrip().removesuffix(end)
        return turn | {"content": content}

    def _check_backslashes(self, messages: list[Message]) -> None:
        """In a program, a tab before such letters is no sign of damage."""
        texts = [message for message in messages if message["role"] != "tool"]
        if self.config.task.rewards.task != "code" and flaws.lost_backslash(texts):
            raise Unplayable("LaTeX whose backslash became a control character (in JSON it must be doubled)")

    def _check_roles(self, messages: list[Message], encoded: Callable[[list[Message]], list[int]]) -> None:
        """Many templates pass over a role that they do not know. `task.system_prompt` may replace system turns."""
        safe = ["user", "assistant"] + ([] if self.config.task.system_prompt == "default" else ["system"])
        marks = {i: f"@{i}@" for i, message in enumerate(messages) if message["role"] not in safe}
        if not marks:
            return
        text = self.tokenizer.decode(encoded([m | {"content": marks.get(i, ".")} for i, m in enumerate(messages)]))
        if lost := [messages[i]["role"] for i, mark in marks.items() if mark not in text]:
            raise UserError(
                f"the model's chat template leaves out a turn with the role {lost[0][:40]!r}. "
                "Give that turn a role that the template writes there, such as user."
            )

    # The tool's replies

    def _calls(self, text: str, follows_reply: bool) -> tuple[list[_Span], str]:
        """Each call that has its reply within the text, with that reply; and the rest of the text."""
        spans: list[_Span] = []
        start = 0
        for stop in re.finditer("|".join(map(re.escape, self.tool.stops)), text) if self.tool else ():
            if stop.start() < start or not text[stop.end() :].strip():  # within a reply, or at the end
                continue
            if reply := self._reply_pattern().match(text, stop.end()):
                spans += [self._written(text[start : stop.end()], follows_reply or bool(spans)), self._reply(reply[1])]
                start = reply.end()
            elif self._is_call(text[start : stop.end()]):
                raise Unplayable("a call of the tool that its reply does not follow")
        if spans and not text[start:].strip():
            raise Unplayable("a turn that ends with the tool's reply")
        return spans, text[start:]

    def _is_call(self, text: str) -> bool:
        return bool(self.tool and text.rstrip().endswith(self.tool.stops) and self.tool.wants_reply(text))

    def _reply_pattern(self) -> re.Pattern[str]:
        """Where the markup has white space there may be any, since the tool's own takes its place."""
        assert self.tool
        before, after = self.tool.reply_markup
        closing = _loosely(after) if after.strip() else re.escape(after) or r"\Z"
        return re.compile(rf"\s*{_loosely(before.lstrip())}(.*?){closing}", re.DOTALL)

    def _reply_in_turns(self, between: list[Message]) -> _Span:
        """A reply that the data holds as a turn of its own, with or without its markup."""
        text = "\n".join(message["content"] for message in between)
        marked = self._reply_pattern().fullmatch(text.rstrip())
        return self._reply(marked[1] if marked else text)

    def _reply(self, text: str) -> _Span:
        assert self.tool
        reply = Reply(text, *self.tool.reply_markup)
        return _Span(replies.encoded(reply, self.tokenizer, self.config.tool.reply_tokens), is_written=False)


def _check(turns: list[Message]) -> None:
    if not turns:
        raise Unplayable("no turn of the assistant")
    if any(one["role"] == other["role"] == "assistant" for one, other in itertools.pairwise(turns)):
        raise Unplayable("two turns of the assistant in a row")
    if turns[-1]["content"].lstrip().startswith("<think>") and "</think>" not in turns[-1]["content"]:
        raise Unplayable("a thought that never closes")
    for turn in turns:
        if turn["role"] == "assistant" and not ((turn["content"] or "").strip() or "tool_calls" in turn):
            raise Unplayable("an empty turn of the assistant")
        if turn["role"] != "assistant" and "tool_calls" in turn:
            raise Unplayable("tool_calls in a turn that is not the assistant's")


def _loosely(markup: str) -> str:
    return r"\s*".join(map(re.escape, re.split(r"\s+", markup)))
