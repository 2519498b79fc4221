"""Runs what the results file lacks, and then writes the page's tables and plot from that file."""

import argparse
import sys
from pathlib import Path

from ripo_jax import cli
from ripo_jax.cli import compilation_cache
from ripo_jax.core.errors import UserError
from study import results
from study.peer import page, race, same_tokens

PARTS = {"same_tokens": same_tokens.missing, "race": race.missing, "race_control": race.missing_controls}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m study.peer", description=__doc__)
    add = parser.add_argument
    add("--only", choices=PARTS, help="one part alone")
    add("--results", type=Path, default=Path("study/peer/results.jsonl"), help="by default %(default)s")
    add("--page", type=Path, default=Path("docs/study.md"), help="by default %(default)s")
    given = parser.parse_args(argv)
    with cli.reporting():
        compilation_cache.use()
        given.results.parent.mkdir(parents=True, exist_ok=True)
        for part in [given.only] if given.only else PARTS:
            for key, result in PARTS[part](results.read(given.results)):
                results.append(given.results, {"key": key, "part": part, **results.rounded(result, digits=7)})
                print(f"done  {key}", flush=True)
        known = results.read(given.results)
        page.write(known, given.page)
        print(f"Page: {given.page}")
        cases = {key: case for key, case in same_tokens.CASES.items() if key in known}
        if wrong := [key for key, case in cases.items() if same_tokens.agrees(known[key]) != case.is_same]:
            raise UserError(f"Not as expected: {'; '.join(wrong)}. The page has the gaps.")


if __name__ == "__main__":
    main(sys.argv[1:])
