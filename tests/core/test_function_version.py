"""The name and the version of a function that is passed as a value."""

import functools
import os
import subprocess
import sys

import needs
import pytest

from ripo_jax.core import function_version, own_code

IMPORTS = """
import abc, collections, dataclasses, enum, functools, logging, re, typing
import numpy as np
from random import choice, random
"""
CELL = """
KEY = "secret-global"
WORDS = {"one", "two", "three", "four", "five"}
ANSWERS = {word: len(word) for word in WORDS}
COUNTS = collections.defaultdict(int, dict.fromkeys(WORDS, 11))
PATTERN = re.compile("[0-9]+")
WEIGHTS = np.array([1.5, 2.5])
LOG = logging.getLogger("reward")
UNUSED = 1000

class Level(enum.Enum):
    EASY = 21

class Pair(typing.NamedTuple):
    left: int = 31

class Base(abc.ABC):
    @property
    def inherited(self):
        return 41

    @functools.cached_property
    def lazy(self):
        return 51

@dataclasses.dataclass
class Scorer(Base):
    weight: float
    marker: object = object()

    def __call__(self, text):
        return helper(text) * self.weight

@functools.cache
def helper(text):
    try:
        first = int(text)
        second = 61
    except ValueError:
        return helper(text[1:])
    return first + second

def make(threshold, token):
    def score(response, problem, scale=71, *, power=81, extra=None):
        if response in {"yes", "no", "maybe"}:
            re.purge()
            LOG.info(KEY + token, choice, random, Level, Pair())
        found = [ANSWERS[word] + COUNTS[word] for word in PATTERN.findall(response)]
        return SCORER(response) > threshold + WEIGHTS[0] + len(found)
    return score

SCORER = Scorer(0.25)
reward = functools.partial(make(0.75, "secret-captured"), extra="secret-bound")
"""


def defined(*cells, file="<cell-1>"):
    notebook = {"__name__": "__main__"}
    for cell in cells:
        exec(compile(cell, file, "exec"), notebook)
    return notebook["reward"]


def version(*cells, **where):
    return function_version.of(defined(*cells, **where), in_workers=True)


def test_names():
    class Judge:
        def __call__(self): ...

        def score(self): ...

    functions = [defined, lambda: 1, functools.partial(version, "x"), Judge, Judge(), Judge().score]
    names = ["defined", "function", "version", "Judge", "Judge", "score"]
    assert [own_code.name_of(function) for function in functions] == [f"<python>:{name}" for name in names]
    assert [own_code.is_given(name) for name in ("<python>:f", "python.py:f", "math")] == [True, False, False]


def test_cells_lines_comments_and_unused_values_do_not_count():
    moved = "\n\n" + CELL.replace("UNUSED = 1000", "UNUSED = 1").replace("    try:", "    # why\n\n    try:")
    assert version(IMPORTS + CELL) == version(IMPORTS, moved, file="<cell-9>")


@pytest.mark.parametrize("seed", ["1", "2"])
def test_another_process_finds_the_same_version_before_and_after_pickling(seed, tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"{IMPORTS}{CELL}\nfrom ripo_jax.workers import own_function\nfrom ripo_jax.core import function_version\n"
        "print(function_version.of(reward, in_workers=True).digest)\n"
        "print(own_function.for_workers('task.reward', '', '', reward).version.digest)"
    )
    environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(needs.ROOT)}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert printed.split() == [version(IMPORTS, CELL).digest] * 2


def test_each_edit_to_what_the_function_reaches_gives_another_version():
    edits = {number: number + "9" for number in ("11", "21", "31", "41", "51", "61", "71", "81", "0.25", "0.75", "2.5")}
    edits |= {text: text + "s" for text in ("secret-global", "secret-captured", "secret-bound", "five", "maybe")}
    edits |= {"[0-9]": "[0-8]", " > ": " >= ", "* self": "+ self", "findall": "split", "ValueError": "KeyError"}
    edits |= {"(response, problem,": "(problem, response,", "        second = 61\n": ""}
    digests = [version(IMPORTS, CELL.replace(old, new)).digest for old, new in edits.items()]
    assert len({*digests, version(IMPORTS, CELL).digest}) == len(edits) + 1


def test_no_value_is_stored():
    assert "secret" not in repr(version(IMPORTS, CELL))


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "marking").mkdir()
    (folder / "__init__.py").touch()
    (folder / "limits.py").write_text("LIMIT = 1")
    (folder / "rules.py").write_text(
        "from .limits import LIMIT\nKEY = 'secret'\ndef check(text, problem):\n    return len(text) > LIMIT"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    for name in ("marking", "marking.limits", "marking.rules"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "cell",
    [
        "from marking.rules import check as reward",
        "from marking.rules import check\nreward = lambda *both: check(*both)",
        "import marking.rules\nreward = lambda *both: marking.rules.check(*both)",
        "def reward(*both):\n    from marking import rules\n    return rules.check(*both)",
    ],
)
def test_a_local_module_counts_with_what_it_imports(cell, package):
    before = version(cell)
    (package / "limits.py").write_text("LIMIT = 2")
    after = version(cell)
    assert list(before.imports) == ["marking", "marking.limits", "marking.rules"]
    assert [name for name in before.imports if before.imports[name] != after.imports[name]] == ["marking.limits"]
    assert "secret" not in repr(before)


@pytest.mark.parametrize("in_workers", [False, True])
def test_an_assignment_in_a_module_counts_only_where_the_function_would_see_it(in_workers, package):
    function = defined("from marking.rules import check as reward")
    before = function_version.of(function, in_workers)
    sys.modules["marking.rules"].LIMIT = 5
    assert (function_version.of(function, in_workers) == before) == in_workers
