"""Text to token ids and back, from `tokenizer.json` or a SentencePiece model."""

import itertools
import re
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from ripo_jax.core.errors import UserError
from ripo_jax.storage.hub import ModelFiles


class _Json:
    """The vocabulary of a `tokenizer.json`."""

    def __init__(self, path: Path) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.named: dict[str, str] = {}  # such as bos_token
        self.added: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special: set[int] = {i for i, token in added.items() if token.special}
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
    """The vocabulary of a SentencePiece model.

    SentencePiece reads the spelling of a control or added token as plain text, so those are split out here.
    """

    def __init__(self, path: Path, added: dict[str, int], ordinary: set[int]) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self._ids = {model.id_to_piece(i): i for i in range(model.vocab_size()) if model.is_control(i)} | added
        self.added = {i: token for token, i in self._ids.items()}
        self.special = self.added.keys() - ordinary
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        own = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
        self.named: dict[str, str] = {key: model.id_to_piece(i) for key, i in own.items() if i >= 0}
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


def read(files: ModelFiles, settings: dict[str, Any]) -> _Json | _SentencePiece:
    path = files.find("tokenizer.json") or files.find("tokenizer.model")
    if path is None:
        raise UserError(f"The model {files.path} has neither tokenizer.json nor tokenizer.model.")
    listed = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    added = files.json("added_tokens.json") if path.suffix == ".model" else {}
    added |= {token["content"]: i for i, token in listed.items()}
    ordinary = {i for i, token in listed.items() if not token.get("special")}
    try:
        return _Json(path) if path.suffix == ".json" else _SentencePiece(path, added, ordinary)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"Could not read {path}: {error}") from error
