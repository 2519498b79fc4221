"""Writes the tables and plots into the study's page, each between its two comments."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from study import effects, plan, plots
from study.claims import CLAIMS, NEWER, PARENTS, RIVALS, Test
from study.effects import Table, effect, entropy_kept, gain, points, points_at_64, spike
from study.results import Result, accuracy

_NOT_RUN = "runs are missing"
_WARNINGS = {
    "skipped_updates": "Some gradients were not finite, which the spike leaves out",
    "failed": "Left out, since training broke down on some seed",
}
_COMPARED = {"Accuracy": points, "pass@64": points_at_64, "Entropy kept": entropy_kept}


def write(results: Sequence[Result], page: Path) -> None:
    """A page that does not exist gets the tables and plots alone."""
    parts = tables(results)
    folder = page.with_suffix("")
    files = plots.draw(complete(results, "reported", plan.SEEDS), folder)
    parts["plots"] = "\n\n".join(f"![{about}]({folder.name}/{name})" for name, about in files.items())
    page.write_text(filled(page.read_text() if page.exists() else "", parts))


def filled(text: str, parts: dict[str, str]) -> str:
    for name, part in parts.items():
        block = f"<!-- {name} -->\n{part}\n<!-- end -->"
        found = re.search(rf"<!-- {name} -->\n.*?<!-- end -->", text, re.DOTALL)
        text = text[: found.start()] + block + text[found.end() :] if found else f"{text}\n{block}\n"
    return text


def complete(results: Sequence[Result], stage: str, seeds: range) -> Table:
    """The methods that have finished every seed."""
    found: dict[str, dict[int, Result]] = {}
    for result in results:
        if result["stage"] == stage and not result.get("failed"):
            found.setdefault(result["method"], {})[result["seed"]] = result
    return {name: dict(sorted(runs.items())) for name, runs in found.items() if set(runs) == set(seeds)}


def tables(results: Sequence[Result]) -> dict[str, str]:
    table = complete(results, "reported", plan.SEEDS)
    compared = {"ripo": RIVALS} | NEWER | PARENTS | {name: plan.REAL for name in table if ":" in name}
    warning = ""
    for key, words in _WARNINGS.items():
        if names := {_name(run["method"]) for run in results if run.get(key) and run["stage"] != "tuning"}:
            warning += f"\n\n{words}: {', '.join(sorted(names))}."
    return {
        "claims": markdown(
            ["Claim", "Measure", "Claimed", "Found", "Verdict"], [_claim(table, name) for name in CLAIMS]
        ),
        "pairs": _pairs(table, [(name, other) for name, others in compared.items() for other in others]),
        "methods": _methods(table) + warning,
        "real": _real(complete(results, "real", plan.REAL_SEEDS)),
    }


def _claim(table: Table, name: str) -> list[str]:
    tests = CLAIMS[name]
    what = [f"{test.what}: {' − '.join(_name(x) for x in (test.method, test.less) if x)}" for test in tests]
    head = [name, "<br>".join(what), "<br>".join(map(_claimed, tests))]
    if not all(method in table for test in tests for method in (test.method, test.less) if method):
        return [*head, "", _NOT_RUN]
    found = [effect(table, test.measure, test.method, test.less, test.relative) for test in tests]
    verdicts = [effects.verdict(x, test.above, test.below) for x, test in zip(found, tests, strict=True)]
    marks = {"supported": "✓", "contradicted": "✗", "inconclusive": "?"}
    cells = [f"{marks[verdict]} {x}" for x, verdict in zip(found, verdicts, strict=True)]
    return [*head, "<br>".join(cells), f"**{effects.joint(verdicts)}**"]


def _claimed(test: Test) -> str:
    return f"> {test.above}" if math.isinf(test.below) else f"{test.above} to {test.below}"


def _pairs(table: Table, pairs: Sequence[tuple[str, str]]) -> str:
    words = {"supported": "better", "contradicted": "worse", "inconclusive": "no better or worse, as far as this shows"}

    def cells(method: str, other: str) -> list[str]:
        if method not in table or other not in table:
            return [*[""] * (len(_COMPARED) + 1), _NOT_RUN]
        found = [effect(table, measure, method, other) for measure in _COMPARED.values()]
        alike = _tuned(table, method) == _tuned(table, other)
        return [*map(str, found), "yes" if alike else "no", words[effects.verdict(found[0], above=0)]]

    rows = [[f"{_name(method)} − {_name(other)}", *cells(method, other)] for method, other in pairs]
    return markdown(["Difference", *_COMPARED, "Same rate and δ", "In accuracy, the first is"], rows)


def _methods(table: Table) -> str:
    def row(name: str) -> list[str]:
        runs = list(table[name].values())
        by_level = [100 * statistics.fmean(x) for x in zip(*(run["pass_at"]["1"] for run in runs), strict=True)]
        return [
            *(_name(name), _tuned(table, name), str(effect(table, points, name))),
            " / ".join(f"{x:.1f}" for x in by_level),
            *(f"{effect(table, measure, name).mean:z.1f}" for measure in (gain, points_at_64, entropy_kept, spike)),
            _held(runs),
        ]

    head = ["Method", "Rate; δ or weight", "Accuracy", "By level", "Gain", "pass@64", "Entropy kept", "Spike", "Held"]
    return markdown(head, [row(name) for name in table])


def _held(runs: Sequence[Result]) -> str:
    """In percent, the tokens clipped at each bound and the updates in which DisCO's constraint was active."""

    def percent(key: str) -> float:
        return 100 * statistics.fmean(run.get(key, 0) for run in runs)

    low = percent("clipped_low")
    high = percent("clipped_high")
    parts = [f"{low:.2f} / {high:.2f}"] if low or high else []
    if "hinge_active" in runs[0]:
        parts.append(f"D > δ: {percent('hinge_active'):.0f}")
    return "; ".join(parts)


def _tuned(table: Table, method: str) -> str:
    settings = next(iter(table[method].values()))["settings"]
    return "; ".join(settings[key] for key in plan.TUNED if key in settings)


def _real(table: Table) -> str:
    def row(name: str) -> list[str]:
        if name not in table:
            return [_name(name), _NOT_RUN, "", "", ""]
        seeds = ", ".join(f"{100 * accuracy(run):.1f}" for run in table[name].values())
        lead = str(effect(table, points, name, "grpo")) if name != "grpo" and "grpo" in table else ""
        kept = effect(table, entropy_kept, name).mean
        return [_name(name), seeds, f"{effect(table, gain, name).mean:.1f}", lead, f"{kept:.1f}"]

    return markdown(["Method", "Accuracy by seed", "Gain", "Less `grpo`'s", "Entropy kept"], list(map(row, plan.REAL)))


def _name(method: str) -> str:
    return "`" + re.sub(r"[`|\n]", " ", method) + "`"


def markdown(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
