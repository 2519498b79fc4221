"""Answers in progress, as the sampler holds them."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence

import numpy as np

from ripo_jax.core.episodes import Episode, Routes


@dataclasses.dataclass(eq=False)
class SharedPrompt:
    """The tokens that some drafts begin with, and the pages of the cache that they share."""

    tokens: list[int]
    pages: list[int] | None = None  # hold tokens[:-1]; None while they are not cached
    is_seen: bool = False  # by the table that proposals come from
    routes: np.ndarray | None = None  # `Routes.prompt`

    @functools.cached_property
    def label(self) -> int:
        """A number that follows from the tokens."""
        return zlib.crc32(np.array(self.tokens, np.int32).tobytes()) >> 1


@dataclasses.dataclass(eq=False)
class Draft:
    """One answer's tokens so far, and its pages. The fields that it shares with `Episode` mean the same."""

    prompt: SharedPrompt
    sample: int  # it decides the random draws
    limit: int  # the most tokens that it may get
    number: int = 0  # its place among the answers that were asked for
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)
    entropy: list[float] = dataclasses.field(default_factory=list)
    finished: bool = False
    shared: list[int] = dataclasses.field(default_factory=list)  # the prompt's full pages
    own: list[int] = dataclasses.field(default_factory=list)  # the pages that follow those
    seen: int = 0  # how many of its tokens are in the table that proposals come from
    routes: list[np.ndarray] = dataclasses.field(default_factory=list)  # `Routes.answer`, in parts
    routed: int = 0  # their length together

    @property
    def position(self) -> int:
        """Where its newest token stands."""
        return len(self.prompt.tokens) + len(self.tokens) - 1

    @property
    def pages(self) -> list[int]:
        return self.shared + self.own

    def last(self, count: int) -> list[int]:
        """So many tokens up to its newest, with zeros before the prompt."""
        return ([0] * count + self.prompt.tokens[-count:] + self.tokens[-count:])[-count:]

    def append(self, tokens: list[int], logp: list[float], entropy: list[float]) -> None:
        self.tokens += tokens
        self.logp += logp
        self.entropy += entropy

    def add_routes(self, routes: np.ndarray) -> None:
        self.routes.append(routes)
        self.routed += len(routes)

    def cut(self, length: int) -> None:
        del self.tokens[length:], self.logp[length:], self.entropy[length:]
        self.seen = min(self.seen, length)
        if length < self.routed:
            self.routes = [np.concatenate(self.routes)[:length]]
            self.routed = length

    def episode(self) -> Episode:
        """Its tokens as arrays, with no reward yet."""
        of_prompt = self.prompt.routes
        return Episode(
            tokens=np.array(self.tokens, np.int32),
            logp=np.array(self.logp, np.float32),
            entropy=np.array(self.entropy, np.float32),
            mask=np.ones(len(self.tokens), bool),
            finished=self.finished,
            routes=Routes(of_prompt, np.concatenate(self.routes)) if self.routes and of_prompt is not None else None,
        )


def blank(
    prompts: Sequence[Sequence[int]], size: int, limit: int | np.ndarray, slots: int, draws: np.ndarray | None = None
) -> list[list[Draft]]:
    """Lists of answers that share a prompt's pages. A group larger than one replica's `slots` is split.

    Answer g to prompt q has the number q × size + g. Its random draws follow from that number, or from its entry in
    `draws` [Q, G] if that is given. `limit` is one length limit, or one for each answer.
    """
    limits = np.broadcast_to(limit, (len(prompts), size))
    draws = np.arange(limits.size).reshape(limits.shape) if draws is None else draws
    lists = []
    for q, tokens in enumerate(prompts):
        for first in range(0, size, slots):
            prompt = SharedPrompt([int(token) for token in tokens])
            part = range(first, min(first + slots, size))
            lists.append([Draft(prompt, int(draws[q, g]), int(limits[q, g]), q * size + g) for g in part])
    return lists
