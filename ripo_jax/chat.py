"""Turns messages into the text of a prompt, with the model's chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from ripo_jax.errors import UserError

Messages = Sequence[Mapping[str, str]]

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


class ChatTemplate:
    """A Jinja chat template. It comes with a downloaded model, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        names: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, **special_tokens}
        try:
            self._template = environment.from_string(source, globals=names)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template does not parse: {error}") from error
        self._bos = special_tokens.get("bos_token", "")

    def prompt(self, messages: Messages, system_prompt: str = "default") -> str:
        """The text up to where the assistant speaks.

        `system_prompt` is "default" for whatever the messages and the template do, empty for no system turn at all,
        or the text of one, which replaces any in `messages`.
        """
        if system_prompt == "default":
            return self._render(messages, True)
        turns = [message for message in messages if message["role"] != "system"]
        if system_prompt:
            return self._render([{"role": "system", "content": system_prompt}, *turns], True)
        preamble, kept = self._preamble
        return kept + self._render(turns, True).removeprefix(preamble)

    @functools.cached_property
    def _preamble(self) -> tuple[str, str]:
        """What the template writes ahead of the first user turn, and the part of that (BOS) which is no system turn.

        Templates have no switch for their default system turn. So this learns how a user turn opens from a second
        one, and takes what stands before the first.
        """
        turns = [{"role": role, "content": f"@{i}@"} for i, role in enumerate(("user", "assistant", "user"))]
        text = self._render(turns, False)
        closing = self._render(turns[:2], False).partition("@1@")[2]
        opening = text.partition("@1@")[2].partition("@2@")[0].removeprefix(closing)
        head = text.partition("@0@")[0]
        if "@2@" not in text or not head.endswith(opening):
            raise UserError("This chat template's system turn cannot be removed. Set task.system_prompt=default.")
        preamble = head.removesuffix(opening)
        return preamble, self._bos if preamble.startswith(self._bos) and not opening.startswith(self._bos) else ""

    def _render(self, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=add_generation_prompt, tools=None)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template failed: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
