"""Turns messages into the text of a prompt, with the model's chat template."""

import datetime
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ripo_jax.core.errors import UserError

Messages = Sequence[Mapping[str, Any]]

# For a model with no template of its own.
PLAIN = """\
{% for message in messages %}
{% if message.role == 'system' %}{{ message.content }}

{% else %}{{ message.role | capitalize }}: {{ message.content }}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""

# Llama 3.2 writes the date into every prompt. A real one would change a run's prompts when it resumes.
_TODAY = datetime.date(2024, 7, 26)

_BLANK = "@text@"
_PROBE = [{"role": role, "content": _BLANK} for role in ("user", "assistant", "user")]
_TURN = "\ufdd1"  # stands for the model's turn. Unicode sets it aside for a program's own use.
_ASKED = {"role": "user", "content": "."}
_SCHEMA = {"name": "probe", "description": _BLANK, "parameters": {"type": "object", "properties": {}}}
_TOOLS = {"tools": [{"type": "function", "function": _SCHEMA}]}
PROBE_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"number": 1}}}


class Seams(NamedTuple):
    """What a template writes around the texts of a conversation."""

    start: str = ""  # before the first user's text
    before_answer: str = ""  # between a user's text and the assistant's
    after_answer: str = ""  # between that and the next user's
    closing: str = ""  # after the assistant's text, if that is the last
    cue: str = ""  # after the last user's text, for the model to go on from
    user_opening: str = ""  # the part of `after_answer` that belongs to the user's turn


class ChatTemplate:
    """A Jinja chat template. It comes with a downloaded model, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        names: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, **special_tokens}
        try:
            self._template = environment.from_string(source, globals=names)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template does not parse: {error}") from error
        self.bos = special_tokens.get("bos_token", "")
        self._eos = special_tokens.get("eos_token", "")

    def prompt(
        self, messages: Messages, system_prompt: str = "default", arguments: Mapping[str, Any] | None = None
    ) -> str:
        """The text up to where the assistant speaks. `arguments` are the template's variables, such as `tools`.

        `system_prompt` is "default" for whatever the messages and the template do, empty for no system turn at all,
        or the text of one, which replaces any in `messages`. Tools keep the system turn that describes them.
        """
        arguments = arguments or {}
        if system_prompt == "default":
            return self._render(messages, True, arguments)
        turns = [message for message in messages if message["role"] != "system"]
        if system_prompt or arguments.get("tools"):
            return self._render([{"role": "system", "content": system_prompt}, *turns], True, arguments)
        preamble, kept = self._preamble(arguments)
        return kept + self._render(turns, True, arguments).removeprefix(preamble)

    def after_turn(
        self,
        earlier: Messages,
        replies: Messages,
        system_prompt: str = "default",
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The text from the end of the assistant's turn, which follows `earlier`, to where it speaks again.

        A template may rewrite earlier turns, as Qwen3's drops their thinking, so one rendering need not begin with the
        last. This one has a mark in place of the turn, and of the messages before it only the roles.

        Mistral's moves the system's text and the tools to the last user's turn. They are left out here, since the
        prompt has them.
        """
        outline = [m if m["role"] == "system" else {"role": m["role"], "content": "."} for m in earlier]
        if self._moves_system:
            outline = [m for m in outline if m["role"] != "system"]
            replies = [m for m in replies if m["role"] != "system" or system_prompt == "default"]
            system_prompt = "default"
        if arguments and self._moves_tools:
            arguments = {**arguments, "tools": None}
        text = self.prompt([*outline, {"role": "assistant", "content": _TURN}, *replies], system_prompt, arguments)
        if _TURN not in text:
            raise UserError("The model's chat template leaves out the assistant's turns, so a chat cannot go on.")
        return text.partition(_TURN)[2]

    @functools.cached_property
    def seams(self) -> Seams | None:
        """Learnt from a made-up conversation, which some templates want with a system turn, or of one exchange."""
        for system, turns in itertools.product(([], [{"role": "system", "content": "."}]), (_PROBE, _PROBE[:2])):
            try:
                whole = self._render(system + turns, False, {})
                answered = self._render(system + _PROBE[:2], False, {})
                asked = self._render(system + _PROBE[:1], True, {})
            except UserError:
                continue
            if len(parts := whole.split(_BLANK)) == len(turns) + 1:
                closing, cue = answered.rpartition(_BLANK)[2], asked.rpartition(_BLANK)[2]
                return Seams(parts[0], parts[1], parts[2], closing, cue, self._user_opening(parts[2], closing, system))
        return None

    @functools.cached_property
    def takes_calls_as_text(self) -> bool:
        """Whether it asks for calls in Qwen's tags but passes over `tool_calls`, as SmolLM3's does."""
        turn = {"role": "assistant", "content": ""}
        text = self._tried([_ASKED, turn], _TOOLS)
        asks = all(word in text for word in ("<tool_call>", "</tool_call>", "name", "arguments"))
        return asks and text == self._tried([_ASKED, turn | {"tool_calls": [PROBE_CALL]}], _TOOLS)

    @functools.cached_property
    def _moves_system(self) -> bool:
        return self._is_in_later_turn([{"role": "system", "content": _BLANK}], {})

    @functools.cached_property
    def _moves_tools(self) -> bool:
        return self._is_in_later_turn([], _TOOLS)

    def _is_in_later_turn(self, system: Messages, arguments: Mapping[str, Any]) -> bool:
        """Whether the blank in either argument is written after the assistant's first turn."""
        turns = [*system, _ASKED, {"role": "assistant", "content": _TURN}, _ASKED]
        return _BLANK in self._tried(turns, arguments).partition(_TURN)[2]

    def _user_opening(self, after_answer: str, closing: str, system: Messages) -> str:
        """A template may close the last turn with EOS, beside or in place of what closes the others."""
        if after_answer.startswith(closing):
            return after_answer.removeprefix(closing)
        of_user = self._tried([*system, _PROBE[0]], {}).rpartition(_BLANK)[2]
        ends = (end.removesuffix(self._eos) for end in (closing, of_user))
        return after_answer.removeprefix(next((end for end in ends if end and after_answer.startswith(end)), ""))

    def _tried(self, messages: Messages, arguments: Mapping[str, Any]) -> str:
        """A made-up conversation's text, which is empty if the template refuses it."""
        try:
            return self._render(messages, False, arguments)
        except UserError:
            return ""

    def _preamble(self, arguments: Mapping[str, Any]) -> tuple[str, str]:
        """What the template writes ahead of the first user turn, and the part of that (BOS) which is no system turn.

        Templates have no switch for their default system turn. So this learns how a user turn opens from a second
        one, and takes what stands before the first.
        """
        seams = self.seams
        if not seams or not seams.start.endswith(opening := seams.user_opening):
            raise UserError("This chat template's system turn cannot be removed. Set task.system_prompt=default.")
        start = self._render(_PROBE, False, arguments).partition(_BLANK)[0] if arguments else seams.start
        preamble = start.removesuffix(opening)
        return preamble, self.bos if preamble.startswith(self.bos) and not opening.startswith(self.bos) else ""

    def _render(self, messages: Messages, add_generation_prompt: bool, arguments: Mapping[str, Any]) -> str:
        given = {"tools": None, "documents": None, **arguments}
        turns = list(map(_as_templates_expect, messages))
        try:
            return self._template.render(given, messages=turns, add_generation_prompt=add_generation_prompt)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The model's chat template failed: {error}") from error


class _Generation(jinja2.ext.Extension):
    """The tag `{% generation %}`, which marks the assistant's part for supervised training. It writes its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a null field is an absent one, and earlier thinking goes by both of its usual names."""
    fields = {key: value for key, value in message.items() if value is not None}
    if thoughts := [fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields]:
        fields["reasoning_content"] = thoughts[0]
        fields.setdefault("thinking", thoughts[0])
    return fields


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
