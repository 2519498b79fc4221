"""Opens a run on every host: checks it, locks its folder and finds where it stands."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ripo_jax import environment, hosts
from ripo_jax.config import Config
from ripo_jax.environment import Environment
from ripo_jax.errors import Stopped, UserError
from ripo_jax.models import weights
from ripo_jax.training import branching, checkpoints
from ripo_jax.training.run_folder import RunFolder
from ripo_jax.training.setup import Setup
from ripo_jax.training.state import Progress, RunState
from ripo_jax.training.update import Updater

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    setup: Setup
    environment: Environment
    folder: RunFolder
    checkpoints: checkpoints.Checkpoints
    facts: dict[str, Any]
    parent: branching.Parent | None  # while a branch has no checkpoint of its own

    def load(self) -> tuple[Updater, RunState, Progress]:
        folder, parent, step = self.folder, self.parent, self.checkpoints.latest
        folder.begin(parent.checkpoint.step if parent else step, self.facts, parent)
        with hosts.together():
            saved = parent.checkpoint if parent else checkpoints.find(folder.path, step) if step else None
        progress = parent.progress(self.facts) if parent else saved.progress() if saved else Progress()
        _log.info("%s in %s.", f"Resuming after step {step}" if step else "Starting", folder.path)
        if not saved or self.setup.arch.lora_rank or self.setup.layout.objective.needs_reference:
            hosts.gather(lambda: weights.verify(self.setup.files, self.setup.arch))  # one host's download may fail
        updater, state = self.setup.load(saved, not parent or parent.passes_objective_state(self.facts))
        self.checkpoints.save(state, progress)  # so that a branch no longer needs its parent
        return updater, state, progress

    @contextlib.contextmanager
    def saving_if_stopped(self, state: RunState, progress: Progress) -> Iterator[None]:
        """Around work that leaves the state as the last finished step left it."""
        try:
            yield
        except (UserError, Stopped):
            self.checkpoints.save(state, progress)
            self.checkpoints.wait()
            raise


@contextlib.contextmanager
def opened(
    config: Config, workdir: str | os.PathLike[str], devices: Sequence[jax.Device], branch: str | None
) -> Iterator[Run]:
    hosts.agree(config.flat() | {"--from": branch})
    folder = RunFolder(workdir, config)
    origin = _origin(folder, branch)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            outside = stack.enter_context(environment.opened(config))
            fresh = origin and not checkpoints.steps(folder.path / "checkpoints")
            parent = branching.Parent(*origin, config) if origin and fresh else None
            revision = (parent.record if parent else folder.record).get("model_revision")
            setup = Setup(config, devices, revision, outside.settings)
            outside.grader.wait_until_ready()
        facts = setup.facts() | {"reward_source": outside.grader.source, "tool_fingerprint": outside.tool_fingerprint}
        facts["branched_from"] = origin
        hosts.agree(facts | {"model_location": None})
        with folder:
            folder.check(facts)
            place = folder.path / "checkpoints"
            with checkpoints.Checkpoints(place, config.checkpoint, folder.milestones, folder.confirm) as saves:
                yield Run(setup, outside, folder, saves, facts, None if saves.latest else parent)


def _origin(folder: RunFolder, branch: str | None) -> tuple[str, int] | None:
    """The run and step that this one branches from. Once that is recorded, --from may be given again or left out."""
    run, step = folder.record.get("branched_from") or (None, 0)
    origin = branching.parse(branch) if branch else (run, step) if run else None
    if folder.record and origin and origin != (run, step):
        raise UserError(f"{folder.path} holds a run that did not branch from {branch}. Choose a new --workdir.")
    return origin
