"""What answers meet outside the model: their reward, and perhaps a tool."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

from ripo_jax.config import Config
from ripo_jax.tasks.grading import Grader
from ripo_jax.tasks.own_tool import OwnTool
from ripo_jax.tasks.tool import Tool


@dataclasses.dataclass(frozen=True)
class Environment:
    config: Config
    grader: Grader
    tool: Tool | None

    @property
    def tool_fingerprint(self) -> str | None:
        return _digest(self.tool.fingerprint) if self.tool else None

    @property
    def settings(self) -> dict[str, Any]:
        """What a score depends on here, for an evaluation's record."""
        config, source = self.config, self.grader.source
        found: dict[str, Any] = {"reward": _short(config.task.reward) + (f"-{_digest(source)}" if source else "")}
        if config.task.reward == "code":
            found |= {f"code.{key}": value for key, value in vars(config.code).items() if key != "unsafe_no_sandbox"}
        if self.tool:
            found |= {f"tool.{key}": value for key, value in vars(config.tool).items()}
            found["tool.name"] = f"{_short(config.tool.name)}-{self.tool_fingerprint}"
        if config.tool.name == "search":
            found |= {"search.top_k": config.search.top_k, "search.url": config.search.url}
        return found


@contextlib.contextmanager
def opened(config: Config) -> Iterator[Environment]:
    """The graders are still starting: `grader.wait_until_ready` tells whether the reward loads."""
    task, name = config.task, config.tool.name
    with contextlib.ExitStack() as stack:
        grader = stack.enter_context(Grader(config.grading, task.workers))
        tool: Tool | None = None
        if name == "search":
            from ripo_jax.tasks.search.tool import SearchTool  # slow to import

            tool = stack.enter_context(SearchTool(config.search))
        elif name:
            tool = stack.enter_context(OwnTool(name, task.workers, task.timeout_s, task.memory_gb))
        yield Environment(config, grader, tool)


def _short(name: str) -> str:
    return name.rpartition(":")[2]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
