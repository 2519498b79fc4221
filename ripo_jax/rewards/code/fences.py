"""Finds the program in a response."""

import re

_PYTHON = ("python", "python3", "py", "py3")


def extract(response: str) -> str | None:
    """The last Python block, else the last unlabelled one, else a last one left open; or all, if nothing is fenced."""
    text = response.rpartition("</think>")[2]
    closed: dict[str, str] = {}
    label: str | None = None  # of the open block
    lines: list[str] = []
    margin = ""
    for line in text.split("\n"):
        before, fence, after = line.rstrip().rpartition("```")
        starts = fence and not before.rstrip("`").strip()
        is_python = after.strip().lower() in _PYTHON
        if label is None or (starts and is_python):  # what seemed to open a block was prose, or was abandoned
            if fence and "```" not in before.rstrip("`") and re.fullmatch(r"[\w+#-]*", after.strip()):
                label = "python" if is_python else after.strip()
                lines = []
                margin = before if before.isspace() else ""
        elif starts or (fence and not after):
            closed[label] = "\n".join([*lines, before.rstrip("`").removeprefix(margin)])
            label = None
        else:
            lines.append(line.removeprefix(margin))
    if label is None and not closed:
        program = text
    else:
        program = closed.get("python", closed.get("", "\n".join(lines) if label in ("python", "") else ""))
    return program if program.strip() else None
