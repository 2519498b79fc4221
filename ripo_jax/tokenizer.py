"""Text to token ids and back, from `tokenizer.json` or a SentencePiece model."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from ripo_jax import chat
from ripo_jax.errors import UserError
from ripo_jax.hub import ModelFiles

_log = logging.getLogger(__name__)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    """A model's vocabulary, chat template and stop ids."""

    def __init__(self, files: ModelFiles) -> None:
        settings = files.json("tokenizer_config.json")
        special = {key: _spelling(settings[key]) for key in _SPECIAL_TOKENS if settings.get(key)}
        self._codec = _codec(files, settings)
        self.template = chat.ChatTemplate(_template_source(files, settings), self._codec.special | special)
        self.size = self._codec.size  # A model's head may have more rows than this.

        ids = {key: self._codec.id(token) for key, token in (self._codec.special | special).items()}
        wants_bos = settings.get("add_bos_token", self._codec.bos is not None)
        self._bos = ids.get("bos_token", self._codec.bos) if wants_bos else None

        declared = [files.json(name).get("eos_token_id") for name in ("generation_config.json", "config.json")]
        groups = [entry if isinstance(entry, list) else [entry] for entry in (*declared, ids.get("eos_token"))]
        self.stop_ids = tuple(sorted({i for group in groups for i in group if i is not None}))
        if not self.stop_ids:
            raise UserError(f"The model {files.path} declares no eos_token_id, so its answers could never end.")

    def encode_prompt(self, text: str) -> list[int]:
        """Ids that start with exactly one BOS if the template or the tokenizer asks for one."""
        ids = self._codec.encode(text)
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def encode(self, text: str) -> list[int]:
        return self._codec.encode(text)

    def encode_plain(self, text: str) -> list[int]:
        """For text from outside: where it spells an added or special token, that token comes in pieces."""
        encode, added = self._codec.encode, self._codec.added
        return [j for i in encode(text) for j in (encode(added[i][0]) + encode(added[i][1:]) if i in added else [i])]

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(list(ids))

    def response(self, ids: Sequence[int]) -> str:
        """The text without its stop tokens."""
        return self._codec.decode([i for i in ids if i not in self.stop_ids])


class _Json:
    def __init__(self, path: Path) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.special: dict[str, str] = {}
        self.added: dict[int, str] = {i: t.content for i, t in self._tokenizer.get_added_tokens_decoder().items()}
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        probe = self._tokenizer.encode("0")
        self.bos: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None

    def id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class _SentencePiece:
    """SentencePiece reads the spelling of a control or added token as plain text, so those are split out here."""

    def __init__(self, path: Path, added: dict[str, int]) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self._ids = {model.id_to_piece(i): i for i in range(model.vocab_size()) if model.is_control(i)} | added
        self.added = {i: token for token, i in self._ids.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        own = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
        self.special: dict[str, str] = {key: model.id_to_piece(i) for key, i in own.items() if i >= 0}
        self.size: int = max([model.vocab_size() - 1, *self.added]) + 1
        self.bos: int | None = model.bos_id() if model.bos_id() >= 0 else None

    def id(self, token: str) -> int | None:
        return self._ids.get(token)

    def encode(self, text: str) -> list[int]:
        parts = self._splitter.split(text)
        return [i for part in parts for i in ([self._ids[part]] if part in self._ids else self._model.encode(part))]

    def decode(self, ids: list[int]) -> str:
        runs = itertools.groupby(ids, key=self.added.__contains__)
        return "".join(
            "".join(self.added[i] for i in run) if special else self._model.decode(list(run)) for special, run in runs
        )


def _codec(files: ModelFiles, settings: dict[str, Any]) -> _Json | _SentencePiece:
    path = files.find("tokenizer.json") or files.find("tokenizer.model")
    if path is None:
        raise UserError(f"The model {files.path} has neither tokenizer.json nor tokenizer.model.")
    added = {token["content"]: int(i) for i, token in settings.get("added_tokens_decoder", {}).items()}
    try:
        return _Json(path) if path.suffix == ".json" else _SentencePiece(path, files.json("added_tokens.json") | added)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"Could not read {path}: {error}") from error


def _template_source(files: ModelFiles, settings: dict[str, Any]) -> str:
    if path := files.find("chat_template.jinja"):
        return path.read_text(encoding="utf-8-sig")
    if not (source := settings.get("chat_template")):
        _log.info("%s has no chat template, so prompts get the plain format.", files.path)
        return chat.PLAIN
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}.get("default", source[0]["template"])
    return source


def _spelling(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
