"""A BM25 index of a corpus file. It runs on the host, in NumPy."""

import array
import hashlib
import importlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from ripo_jax.config import Search
from ripo_jax.core import watchdog
from ripo_jax.core.errors import UserError
from ripo_jax.environments.search import cache, terms
from ripo_jax.tasks import files

_KIND = "bm25-1"  # count it up when the terms, the scores or the files change

log = logging.getLogger(__name__)


def _import_bm25s() -> ModuleType:
    """Imports bm25s with `jax.lax` hidden.

    If it can import that, it at once runs a top-k on the default device, and so claims the accelerator.
    """
    lax = sys.modules.get("jax.lax")
    sys.modules["jax.lax"] = None  # type: ignore[assignment]  # makes that import fail
    try:
        return importlib.import_module("bm25s")
    finally:
        if lax:
            sys.modules["jax.lax"] = lax
        else:
            del sys.modules["jax.lax"]
        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG


bm25s = _import_bm25s()
_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)


class Index:
    """A BM25 index of a corpus, built on first use.

    Scores and passages are mapped from the cache; only the vocabulary is read whole.
    """

    def __init__(self, settings: Search) -> None:
        self._top_k = settings.top_k
        folder = cache.folder(_KIND, settings.corpus, lambda draft: _build(settings.corpus, draft))
        try:
            self._bm25 = bm25s.BM25.load(folder, mmap=True, show_progress=False)
            self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
            self._text = np.memmap(folder / "passages", np.uint8, "r", shape=int(self._offsets[-1]))
            self.fingerprint = (folder / "fingerprint").read_text()
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"The index of {settings.corpus} is damaged. Delete {folder} to build it anew.") from error

    def retrieve(self, queries: list[str]) -> list[list[str]]:
        """For each query the contents of its passages, the best first."""
        return [[self._passage(number) for number in self._best(query)] for query in queries]

    def close(self) -> None:
        """The maps go with the last reference, since a batch may still be reading them."""

    def _best(self, query: str) -> np.ndarray:
        """Only passages that share a term with the query. Of equal scores the earlier passage wins."""
        asked = terms.split(query)
        asked = [term for term in asked if term not in _STOP_WORDS] or asked
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(asked))
        found = np.flatnonzero(scores > 0)
        if len(found) > self._top_k:
            found = found[scores[found] >= np.partition(scores[found], -self._top_k)[-self._top_k]]
        return found[np.argsort(-scores[found], kind="stable")[: self._top_k]]

    def _passage(self, number: int) -> str:
        return self._text[self._offsets[number] : self._offsets[number + 1]].tobytes().decode()


def _build(corpus: str, folder: Path) -> None:
    log.info("Indexing %s. This is done once.", corpus)
    vocabulary: dict[str, int] = {}
    documents = []
    offsets = array.array("q", [0])
    digest = hashlib.sha256()
    with (folder / "passages").open("wb") as passages:
        for contents in _contents(corpus):
            data = contents.encode(errors="replace")  # JSON can spell half a surrogate pair
            offsets.append(offsets[-1] + passages.write(data))
            digest.update(b"%d:%b" % (len(data), data))
            ids = [vocabulary.setdefault(term, len(vocabulary)) for term in terms.split(contents)]
            documents.append(array.array("i", ids))
            watchdog.progress()
    if not vocabulary:
        raise UserError(f"{corpus} has no passage with a word in it. Set search.corpus to a file of passages.")
    bm25 = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
    bm25.index((documents, vocabulary), create_empty_token=False, show_progress=False)
    bm25.save(folder, show_progress=False)
    np.save(folder / "offsets.npy", offsets)
    (folder / "fingerprint").write_text(digest.hexdigest()[:16])


def _contents(corpus: str) -> Iterator[str]:
    for row in files.read(corpus):
        cells = {key.strip().lower(): cell for key, cell in row.value.items()} if isinstance(row.value, dict) else {}
        if not isinstance(contents := cells.get("contents"), str):
            raise UserError(
                f"{row.where}: a passage needs `contents`, as text: its title, a line break and the rest.\n"
                f"The row is {str(row.value)[:200]}"
            )
        yield contents
