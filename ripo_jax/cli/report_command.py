"""The `report` command."""

from argparse import Namespace

from ripo_jax.reporting.report import write


def report(given: Namespace) -> None:
    write(given.runs, given.out, given.paper)
    print(f"Report: {given.out}")
    if given.paper:
        print(f"Tables and plots: {given.paper}")
