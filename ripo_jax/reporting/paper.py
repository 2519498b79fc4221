"""The benchmark table as CSV and LaTeX."""

import csv
import io
from collections.abc import Sequence

from ripo_jax.reporting.benchmarks import Entry, Table
from ripo_jax.reporting.estimates import Estimate, Highlight

_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # after \\ or a rule, these would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def files(table: Table) -> dict[str, str]:
    """The text of each file, by name."""
    parts = {"table": table.results, "differences": table.differences}
    writers = {"csv": _csv, "tex": _latex}
    return {
        f"{name}.{kind}": write(table, entries)
        for name, entries in parts.items()
        for kind, write in writers.items()
        if entries
    }


def _csv(table: Table, entries: Sequence[Entry]) -> str:
    """Unrounded and unscaled, with the two ends of each interval in columns of their own."""
    names = ["experiment", "checkpoint", "step", "seeds"]
    if entries[0].minus:
        names += [f"minus_{name}" for name in names]
    stream = io.StringIO()
    writer = csv.writer(stream)
    scores = [_inert(column) + end for column in table.columns for end in ("", " low", " high")]
    writer.writerow([*names, *scores, "interval_over"])
    for entry in entries:
        fields: list[str | float | None] = []
        for side in (entry.checkpoint, entry.minus):
            if side:
                fields += [_inert(side.of.label), side.kind, _steps(side), len(side.steps)]
        for estimate in entry.cells:
            fields += estimate or (None, None, None)
        writer.writerow([*fields, entry.over])
    return stream.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula; in some languages a semicolon begins a cell too."""
    text = _one_line(text).replace(";", ",")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex(table: Table, entries: Sequence[Entry]) -> str:
    paired = entries[0].minus is not None

    def name(side: Highlight) -> str:
        return f"{_escaped(side.of.label)}, {side.kind}"

    def cell(entry: Entry, estimate: Estimate | None) -> str:
        if estimate is None:
            return "--"
        value = f"${table.number(estimate.value, paired)}$"
        if not paired or estimate.low is None or estimate.high is None:
            return value
        ends = f"{table.number(estimate.low, paired)}, {table.number(estimate.high, paired)}"
        mark = r"^\dagger" if entry.over == "problems" else ""
        return f"{value} {{\\scriptsize $[{ends}]{mark}$}}"

    def line(entry: Entry) -> str:
        own = entry.checkpoint
        words = [name(own), name(entry.minus)] if entry.minus else [_escaped(own.of.label), own.kind, _steps(own)]
        return " & ".join([*words, *(cell(entry, estimate) for estimate in entry.cells)]) + r" \\"

    head = ["Method", "Minus"] if paired else ["Method", "Checkpoint", "Step"]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *([r"% Intervals are 95%, over seeds and problems; with \dagger, over problems alone."] if paired else []),
        *(f"% {_escaped(note)}" for note in table.notes),
        r"\begin{tabular}{" + "l" * len(head) + "r" * len(table.columns) + "}",
        r"\toprule",
        " & ".join([*head, *map(_escaped, table.columns)]) + r" \\",
        r"\midrule",
        *map(line, entries),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return _one_line(text).translate(_LATEX)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _steps(checkpoint: Highlight) -> str:
    return ", ".join(map(str, checkpoint.distinct_steps))
