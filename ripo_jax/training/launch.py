"""Opens a run on every host: checks it, locks its folder and finds where it stands."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ripo_jax.cluster import hosts
from ripo_jax.config import Config
from ripo_jax.core.errors import Stopped, UserError
from ripo_jax.environments import environment
from ripo_jax.environments.environment import Environment
from ripo_jax.learner.update import Updater
from ripo_jax.models import identity, weights
from ripo_jax.storage import changes
from ripo_jax.training import branching, checkpoints
from ripo_jax.training.run_folder import RunFolder
from ripo_jax.training.saving import Saver
from ripo_jax.training.setup import Setup
from ripo_jax.training.state import Progress, RunState

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    setup: Setup
    environment: Environment
    folder: RunFolder
    checkpoints: Saver
    facts: dict[str, Any]
    parent: branching.Parent | None  # while a branch has no checkpoint of its own

    def load(self) -> tuple[Updater, RunState, Progress]:
        folder = self.folder
        parent = self.parent
        step = self.checkpoints.latest
        setup = self.setup
        with hosts.together():
            saved = parent.checkpoint if parent else checkpoints.find(folder.path, step) if step else None
            if not saved or setup.arch.lora_rank or setup.layout.objective.needs_reference:
                weights.verify(setup.files, setup.arch)  # one host's download may fail
            contents = (parent.record if parent else folder.record).get("model_contents") or identity.contents(
                setup.files
            )
        hosts.agree({f"the model's {part}": value for part, value in contents.items()})
        start = saved.step if saved else 0
        folder.begin(start, self.facts | {"model_contents": contents}, parent)
        _log.info("%s in %s.", f"Resuming after step {step}" if step else "Starting", folder.path)

        changed = {change["what"] for change in self.facts["changes"] if change["step"] == start}
        progress = parent.progress(self.facts) if parent else saved.progress() if saved else Progress()
        if "reading" in changed:  # the problems may have other numbers now
            progress = dataclasses.replace(progress, carried=())
        if changed & {"reward", "tool", "grading"}:
            progress = progress.starting_carried_anew()
        keeps_state = not changed & {"objective", "reading"}
        keeps_state = keeps_state and (not parent or parent.passes_objective_state(self.facts))
        updater, state = setup.load(saved, keeps_state)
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
    config: Config,
    workdir: str | os.PathLike[str],
    devices: Sequence[jax.Device],
    branch: str | None,
    accept_changes: bool,
) -> Iterator[Run]:
    hosts.agree(config.flat() | {"--from": branch, "--accept-changes": accept_changes})
    folder = RunFolder(workdir, config)
    origin = _origin(folder, branch)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            outside = stack.enter_context(environment.opened(config))
            fresh = origin and not checkpoints.steps(folder.path / "checkpoints")
            parent = branching.Parent(*origin, config, accept_changes) if origin and fresh else None
            setup = Setup(config, devices, parent.record if parent else folder.record, outside.settings)
            reread = setup.is_reread()
            outside.grader.wait_until_ready()
        facts: dict[str, Any] = setup.facts() | outside.facts | {"branched_from": origin}
        hosts.agree(facts | {"model_location": None})
        stack.enter_context(folder)
        folder.check(facts, accept_changes, reread)
        facts["kept_steps"] = folder.kept_steps()

        def is_kept(step: int) -> bool:
            return step in facts["kept_steps"] or any(step % period == 0 for period in folder.milestones)

        saver = stack.enter_context(Saver(folder.path, config.checkpoint, is_kept, folder.confirm))
        if parent and not saver.latest:
            facts["changes"] = changes.up_to(parent.checkpoint.step, parent.record, facts, reread)
        else:
            lost = folder.restore_metrics(saver.latest, accept_changes) if saver.latest else []
            facts["changes"] = changes.up_to(saver.latest, folder.record, facts, reread) + lost
        yield Run(setup, outside, folder, saver, facts, None if saver.latest else parent)


def _origin(folder: RunFolder, branch: str | None) -> tuple[str, int] | None:
    """The run and step that this one branches from. Once that is recorded, --from may be given again or left out."""
    run, step = folder.record.get("branched_from") or (None, 0)
    origin = branching.parse(branch) if branch else (run, step) if run else None
    if folder.record and origin and origin != (run, step):
        raise UserError(f"{folder.path} holds a run that did not branch from {branch}. Choose a new --workdir.")
    return origin
