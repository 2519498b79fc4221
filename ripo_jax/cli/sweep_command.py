"""The `sweep` command."""

import logging
from argparse import Namespace

from etils import epath
from tqdm.contrib.logging import logging_redirect_tqdm

from ripo_jax import storage
from ripo_jax.cli import commands
from ripo_jax.cluster import hosts
from ripo_jax.core.errors import UserError
from ripo_jax.reporting import report
from ripo_jax.training import sweep as sweeps


def sweep(given: Namespace) -> None:
    commands.join_hosts(given)
    with hosts.together():
        folder = storage.path(given.workdir)
        names = [name.strip() for name in given.objectives.split(",") if name.strip()]
        varied = sweeps.combinations(names, given.variant, given.grid)
        jobs = sweeps.jobs(given.config, given.overrides, varied, given.seeds, given.pass_at)
    if given.list:
        commands.say("\n".join(f"{job.name}  {job.label}" for job in jobs))
        return

    failures = []
    with logging_redirect_tqdm([logging.getLogger("ripo_jax")]):
        for job, error in sweeps.run(jobs, folder, given.accept_changes):
            commands.say(f"{'FAILED' if error else 'done  '}  {job.name}  {job.label}")
            if error:
                failures.append(f"{job.name}: {error}")
    _report(folder, jobs)
    with hosts.together():
        if failures:
            raise UserError(f"{len(failures)} of {len(jobs)} runs failed. The first is {failures[0]}")


@hosts.on_leader
def _report(folder: epath.Path, jobs: list[sweeps.Job]) -> None:
    """Of all runs in the folder, these first. Without the failed, an objective would be judged by its lucky seeds."""
    begun = [folder / job.name for job in jobs if storage.exists(folder / job.name / "config.json")]
    if begun:
        report.write([*begun, folder], folder / "report.html")
        commands.say(f"Report: {folder / 'report.html'}")
