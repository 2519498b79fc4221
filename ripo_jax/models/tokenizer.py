"""A model's text side: prompts to token ids, answers back to text, and the tokens that end an answer."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.models import chat, families, vocabulary
from ripo_jax.storage.hub import ModelFiles

_log = logging.getLogger(__name__)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_CUT = "\ufdd0"  # Unicode sets it aside for a program's own use. Text is encoded in pieces that end at it.
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


class Tokenizer:
    """A model's vocabulary, chat template and stop ids."""

    def __init__(self, files: ModelFiles) -> None:
        settings = files.json("tokenizer_config.json")
        self._codec = codec = vocabulary.read(files, settings)
        named = codec.named | {key: _spelling(settings[key]) for key in _SPECIAL_TOKENS if settings.get(key)}
        sources = _template_sources(files, settings)
        self.template = chat.ChatTemplate(sources["default"], named)
        self._tool_template = chat.ChatTemplate(sources["tool_use"], named) if "tool_use" in sources else self.template
        self.size = codec.size  # A model's head may have more rows than this.
        has_line_break = "\n" in codec.decode(codec.encode("\n"))
        self._adds_space = has_line_break and self._after_line_break("0") != codec.encode("0")  # as SentencePiece does
        self._markup = {i: token for i, token in codec.added.items() if token.replace("▁", " ").strip()}

        ids = {key: codec.id(token) for key, token in named.items()}
        wants_bos = settings.get("add_bos_token", codec.bos is not None)
        self._bos = ids.get("bos_token", codec.bos) if wants_bos else None

        of_model = families.text_settings(files.json("config.json"))
        self._seams = self.template.seams or chat.Seams()
        declared = [own.get("eos_token_id") for own in (files.json("generation_config.json"), of_model)]
        groups = [entry if isinstance(entry, list) else [entry] for entry in (*declared, ids.get("eos_token"))]
        stops = {i for group in groups for i in group if i is not None}
        self.undeclared_stop = end if (end := self._end_of_turn()) not in stops else None
        self.stop_ids = tuple(sorted(stops if end is None else stops | {end}))
        if not self.stop_ids:
            raise UserError(f"The model {files.path} declares no eos_token_id, so its answers could never end.")

        # DeepSeek's tokens for the roles are not flagged as special, so the template is asked too.
        roles = [*self._added_in(self._seams.before_answer)[:1], *self._added_in(self._seams.user_opening)]
        control = codec.special | {i for i in (*roles, *self.stop_ids) if i in codec.added}
        self._control = _any_of(codec.added[i] for i in sorted(control))
        self._added = _any_of(self._markup.values())

        # Gemma 3 1B has no row for its tokenizer's last token, which stands for images. No text is encoded to that.
        rows = of_model.get("vocab_size", self.size)
        used = {*self.stop_ids, *ids.values(), self._bos}
        unwritten = {i for i in codec.special - used if not any(codec.added[i] in text for text in sources.values())}
        if rows < self.size and unwritten.issuperset(range(rows, self.size)):
            self.size = rows

    @property
    def takes_calls_as_text(self) -> bool:
        """Whether calls of functions belong in a turn's content, in Qwen's tags."""
        return self._tool_template.takes_calls_as_text

    def prompt(
        self, messages: chat.Messages, system_prompt: str = "default", arguments: Mapping[str, Any] | None = None
    ) -> tuple[str, list[int]]:
        """Its text and ids. Only the template writes special tokens: one that a message spells stays text."""
        if len(messages) == 1 and self.is_templated(text := messages[0]["content"]):
            return text, self.encode_prompt(text)
        template = self._template_for(arguments)
        text = template.prompt(messages, system_prompt, arguments)
        given = [list(messages), arguments]
        if (cut := _with_cuts(given, self._control)) == given:
            return text, self.encode_prompt(text)
        first, *rest = template.prompt(cut[0], system_prompt, cut[1]).split(_CUT)
        if "".join([first, *rest]) != text:
            raise UserError(f"The chat template cannot keep a special token in this prompt as text: {text!r:.300}")
        return text, self.encode_prompt(first) + self._encode_pieces(rest)

    def after_turn(
        self,
        earlier: chat.Messages,
        replies: chat.Messages,
        system_prompt: str = "default",
        arguments: Mapping[str, Any] | None = None,
        is_closed: bool = True,
    ) -> list[int]:
        """The ids between the model's turn, which follows `earlier`, and its next. No reply makes an added token.

        A turn that `is_closed` ends in a stop token of the model's choice, which takes the place of the template's.
        """
        cut = _with_cuts(list(replies), self._added)
        text = self._template_for(arguments).after_turn(earlier, cut, system_prompt, arguments)
        ids = self._encode_pieces(text.split(_CUT))
        closing = next((place for place, i in enumerate(ids) if i in self.stop_ids), None)
        if is_closed and closing is not None and not self.decode(ids[:closing]).strip():
            return ids[closing + 1 :]
        return ids

    def is_templated(self, text: str) -> bool:
        """Whether it is a whole prompt in this model's chat format: a user's turn, and then the assistant's cue."""
        seams = chat.Seams(*map(_squeezed, self._seams))
        text = _squeezed(text)
        opening = seams.user_opening
        begins_marked = bool(self._control.match(text))
        if not opening:  # the format has no turns
            return begins_marked and text.endswith(seams.cue)
        cue = os.path.commonprefix([seams.cue, seams.before_answer])
        system, _, turns = text.partition(opening)
        if not cue or cue not in turns or self._control.search(turns.rpartition(cue)[2]):
            return False
        if not self._control.search(opening + cue):  # plain words, which a prompt may also quote
            return text.endswith((cue, "<think>"))
        return begins_marked or not system or self._has_bare_system_turn()

    def encode_prompt(self, text: str) -> list[int]:
        """Ids that start with exactly one BOS if the template or the tokenizer asks for one."""
        ids = self.encode(text)
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def encode(self, text: str) -> list[int]:
        return self._checked(self._codec.encode(text), text)

    def encode_continuation(self, text: str) -> list[int]:
        """For text that follows other text, and so must not get the space that some tokenizers put before a text."""
        return self._checked(self._continued(text), text)

    def encode_message(self, text: str, is_continuation: bool = False) -> list[int]:
        """As a message's text is in a prompt: a special token that it spells comes in pieces."""
        pieces = _with_cuts(text, self._control).split(_CUT)
        if is_continuation:
            return self._encode_pieces(pieces)
        return self.encode(pieces[0]) + self._encode_pieces(pieces[1:])

    def encode_plain(self, text: str) -> list[int]:
        """For a continuation from outside: an added or special token comes in pieces, unless it is white space."""
        pieces = _with_cuts(text, self._added).split(_CUT) if self._adds_space else [text]  # it may add one after each
        ids = [i for piece in pieces for i in self._continued(piece)]
        return [j for i in ids for j in (self._spelt(self._markup[i]) if i in self._markup else [i])]

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(list(ids))

    def response(self, ids: Sequence[int]) -> str:
        """The text without its stop tokens."""
        return self._codec.decode([i for i in ids if i not in self.stop_ids])

    def plain(self, ids: Sequence[int]) -> str:
        """The text without any special token."""
        return self.response([i for i in ids if i not in self._codec.special])

    def _encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        return [i for piece in pieces for i in self.encode_continuation(piece)]

    def _spelt(self, token: str) -> list[int]:
        return self._continued(token[0]) + self._continued(token[1:])

    def _continued(self, text: str) -> list[int]:
        return self._after_line_break(text) if self._adds_space else self._codec.encode(text)

    def _after_line_break(self, text: str) -> list[int]:
        """The line break takes any space that the tokenizer adds. If it merges with the text, that stands alone."""
        start, ids = self._codec.encode("\n"), self._codec.encode("\n" + text)
        return ids[len(start) :] if ids[: len(start)] == start else self._codec.encode(text)

    def _checked(self, ids: list[int], text: str) -> list[int]:
        if (highest := max(ids, default=0)) >= self.size:
            raise UserError(
                f"The model has no embedding for its tokenizer's {self.decode([highest])}. "
                f"Remove that token from this text: {text!r:.300}"
            )
        return ids

    def _template_for(self, arguments: Mapping[str, Any] | None) -> chat.ChatTemplate:
        return self._tool_template if arguments and arguments.get("tools") else self.template

    def _end_of_turn(self) -> int | None:
        """The first special token after the assistant's text, or else an added one that follows it at once."""
        after = self._seams.after_answer.lstrip()
        added = self._added_in(after)
        at_once = [i for i in added[:1] if after.startswith(self._codec.added[i])]
        return next(iter([i for i in added if i in self._codec.special] + at_once), None)

    def _added_in(self, text: str) -> list[int]:
        return [i for i in self.encode(text) if i in self._markup]

    def _has_bare_system_turn(self) -> bool:
        """As DeepSeek's format has, where a prompt may begin with any words."""
        try:
            text = self.template.prompt([{"role": "user", "content": "?"}], "@system@")
        except UserError:
            return False
        return text.removeprefix(self.template.bos).startswith("@system@")


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _with_cuts(value: Any, tokens: re.Pattern[str]) -> Any:
    """With a cut after the first character of each of these tokens, in all the texts that it holds."""
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + _CUT + _with_cuts(token[0][1:], tokens), value)
    if isinstance(value, Mapping):
        return {_with_cuts(key, tokens): _with_cuts(item, tokens) for key, item in value.items()}
    return [_with_cuts(item, tokens) for item in value] if isinstance(value, list) else value


def _template_sources(files: ModelFiles, settings: dict[str, Any]) -> dict[str, str]:
    """By name. A model may have a second one, `tool_use`, for prompts with tools."""
    if path := files.find("chat_template.jinja"):
        paths = {"default": path, "tool_use": files.find(TOOL_TEMPLATE)}
        return {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items() if path}
    of_processor = files.json("chat_template.json") if "text_config" in files.json("config.json") else {}
    if not (source := settings.get("chat_template") or of_processor.get("chat_template")):
        _log.info("%s has no chat template, so prompts get the plain format.", files.path)
        return {"default": chat.PLAIN}
    if isinstance(source, list):
        return {"default": source[0]["template"]} | {entry["name"]: entry["template"] for entry in source}
    return {"default": source}


def _spelling(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _squeezed(text: str) -> str:
    return "".join(text.split())
