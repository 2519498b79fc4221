"""What a model would write for a turn of the assistant, after its chat template's cue."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.models.chat import PROBE_CALL, Messages
from ripo_jax.models.tokenizer import Tokenizer

_BLANK = "\ufdd1"  # stands for a turn's text. Unicode sets it aside for a program's own use.
_QUESTION = {"role": "user", "content": "\ufdd2"}  # likewise
_EMPTY_THOUGHT = re.compile(r"^\s*<think>\s*</think>\n*")
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")


class TurnText:
    """For the turns of one conversation.

    The template says what stands around a turn's text. It never sees the text, since many rewrite or drop thoughts.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Messages, system_prompt: str, arguments: Mapping[str, Any]
    ) -> None:
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._arguments = arguments
        self._system = [{"role": "system", "content": "?"}] if prompt[0]["role"] == "system" else []
        self._cue = self._rendered([])
        is_templated = len(prompt) == 1 and tokenizer.is_templated(prompt[0]["content"])
        self._first_cue = prompt[0]["content"] if is_templated else self._cue
        _, found, self._after = self._rendered([{"role": "assistant", "content": _BLANK}]).partition(_BLANK)
        if not found:
            raise UserError("the model's chat template leaves out the assistant's turns.")

    def end(self, is_last: bool) -> int:
        """The token that ends a turn: the template's, or in a format that has none, one that ends an answer.

        A template may have one for the conversation's last turn and another for the rest, as OLMo 3's does.
        """
        after = self._after
        if not is_last:
            text = self._rendered([{"role": "assistant", "content": _BLANK}, {"role": "user", "content": _BLANK}])
            after = text.partition(_BLANK)[2].partition(_BLANK)[0] + after
        stops = self._tokenizer.stop_ids
        return next((i for i in self._tokenizer.encode(after) if i in stops), stops[0])

    def of(self, turn: Mapping[str, Any], is_first: bool) -> str:
        """All of the turn but its `end`. The first follows the prompt, which may bring a cue of its own."""
        content, calls = turn["content"] or "", turn.get("tool_calls")
        if calls and self._tokenizer.takes_calls_as_text:
            content, calls = "\n".join(filter(None, [content.rstrip(), *map(_tagged, calls)])), None
        if calls:
            self._check_calls()
        blank = content.replace(content.strip(), _BLANK, 1) if content.strip() else ""  # a template may trim it
        around = self._around(blank, calls)
        if blank and _BLANK not in around:
            raise UserError(
                "a turn has text beside its tool_calls, which the model's chat template leaves out. "
                "Remove the text, or write the calls into the turn's content."
            )
        bare = _EMPTY_THOUGHT.sub("", around)
        text = thought(turn) + bare.replace(_BLANK, content.strip())
        return self._after_cue(text, self._first_cue if is_first else self._cue, around.removesuffix(bare))

    def _after_cue(self, text: str, cue: str, empty_thought: str) -> str:
        """The text with one thought between it and the cue. `empty_thought` is the template's, if it writes one."""
        has_thought = "</think>" in text
        if cue.rstrip().endswith("<think>"):
            return text.lstrip().removeprefix("<think>").lstrip() if has_thought else f"\n</think>\n\n{text}"
        if cue.rstrip().endswith("</think>"):
            text = _EMPTY_THOUGHT.sub("", text)
            if "</think>" in text:
                raise UserError(
                    "a turn has a thought, but its prompt closes an empty one, as with enable_thinking=False. "
                    "Turn thinking on, or take the thoughts out of the rows."
                )
            return text
        if not empty_thought or not cue.endswith(self._cue):  # or the prompt begins the turn
            return text
        if not has_thought:
            return empty_thought + text
        return text if "<think>" in text else f"<think>\n{text}"  # R1's cue opens the thought, so its answers do not

    def _around(self, content: str, calls: Any) -> str:
        text = self._rendered([{"role": "assistant", "content": content, "tool_calls": calls}])
        return text[len(os.path.commonprefix([self._cue, text])) :].removesuffix(self._after)

    def _check_calls(self) -> None:
        """A turn is encoded as a message's text, in which no special token can stand."""
        try:
            text = self._around("", [PROBE_CALL])
        except UserError:
            text = ""
        if "probe" not in text or self._tokenizer.encode(text) != self._tokenizer.encode_message(text):
            raise UserError(
                "it has tool_calls, which the model's chat template leaves out, refuses or marks with special tokens. "
                "Write the calls into the turn's content, or choose a model such as Qwen or Llama 3."
            )

    def _rendered(self, turns: Messages) -> str:
        """What follows the user's text. What precedes it may depend on the turns, as with Mistral's system text."""
        text = self._tokenizer.prompt([*self._system, _QUESTION, *turns], self._system_prompt, self._arguments)[0]
        return text.rpartition(_QUESTION["content"])[2]


def _tagged(call: Mapping[str, Any]) -> str:
    function = {key: call["function"][key] for key in ("name", "arguments")}
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


def thought(turn: Mapping[str, Any]) -> str:
    """Reasoning that a turn holds in a field of its own, as Qwen3 and DeepSeek-R1 write it."""
    found = next((turn[key] for key in _THOUGHT_FIELDS if turn.get(key)), None)
    if not found:
        return ""
    in_content, is_closed, _ = (turn["content"] or "").partition("</think>")
    if is_closed and str(found).strip() not in in_content:
        raise UserError("a turn has one thought in its content and another in reasoning_content. Keep only one.")
    return "" if is_closed else f"<think>\n{str(found).strip()}\n</think>\n\n"
