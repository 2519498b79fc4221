"""Programming problems and their tests, from the layouts that data sets publish them in."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Row, Rows
from ripo_jax.rewards.code import cases
from ripo_jax.tasks.columns import Columns, find, fold, get, text

MAX_DIGITS = 100_000  # Python's own limit is 4,300, which tests of APPS and TACO pass

_TEST_NAMES = ("input_output", "test_list", "tests", "public_tests")
_CONTEST_TESTS = ("public_tests", "private_tests", "generated_tests")
_KEYS = ("inputs", "outputs", "fn_name", "asserts", "setup", "prelude", "entry_point")
_SKYWORK_TESTS = ("assert_case", "test_code")
_TESTS_AS_TEXT = re.compile(rf'\s*\{{\s*"(?:{"|".join(_KEYS + _SKYWORK_TESTS)}|import_prefix)"\s*:')

_FENCE = "Put all of the code in one ```python block at the end of your answer."
STDIN_INSTRUCTION = f"Write a Python program that reads standard input and prints to standard output. {_FENCE}"
FUNCTION_INSTRUCTION = f"Write the solution in Python, keeping the names that are given. {_FENCE}"
# Each opens what is added to a statement.
STARTER = "Start from this code:"
EXAMPLE = "It must pass tests such as this one:"
NAME = "The tests call the function"


class MalformedTests(UserError):
    pass


@contextlib.contextmanager
def long_integers() -> Iterator[None]:
    usual = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(MAX_DIGITS)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(usual)


def are_tests(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key in value for key in ("inputs", "asserts", *_SKYWORK_TESTS))
    return isinstance(value, str) and bool(_TESTS_AS_TEXT.match(value))


def recognised(columns: Columns) -> bool:
    answer = _answer(columns)
    return are_tests(answer) or (answer is None and (_is_humaneval(columns) or any(find(columns, _TEST_NAMES))))


def _answer(columns: Columns) -> Any:
    return get(columns, "reward_model.ground_truth", "answer", "ground_truth")


def answer_names(columns: Columns, usual: Sequence[str]) -> Sequence[str]:
    """The names that the tests' column may have. Beside a column of tests, an `answer` may be a solution."""
    return usual if are_tests(_answer(columns)) else [*_TEST_NAMES, "test", *usual]


def prompt_names(columns: Columns, usual: Sequence[str]) -> Sequence[str]:
    """The names that the statement's column may have."""
    names = [*usual, "description", "text"]
    # Beside TACO's own columns, a `prompt` is someone's rendering of `question` in their chat template.
    return ["question", *names] if "input_output" in columns else names


def without_bulk(extra: Columns) -> Columns:
    """Leaves out CodeContests' tests, which the answer has, and its gigabytes of submissions."""
    bulk = (*_CONTEST_TESTS, "solutions", "incorrect_solutions") if "generated_tests" in extra else ()
    return {name: value for name, value in extra.items() if fold(name) not in bulk}


def tests(value: Any, columns: Columns, skywork: bool = True) -> str:
    """A problem's answer, from the value of its column of tests. Empty if there are none that can be run."""
    try:
        found = _plain(_decoded(value, columns), columns)
        if skywork and not (found.get("inputs") or found.get("asserts")) and any(map(found.get, _SKYWORK_TESTS)):
            found = _skywork(found)
        kept = {key: found[key] for key in _KEYS if found.get(key) not in (None, "")}
        if found and "inputs" not in found and "asserts" not in found:
            raise UserError(f"the tests need inputs and outputs, or asserts. They have: {', '.join(found)[:200]}.")
        if not any(kept.get(key) for key in ("inputs", "outputs", "asserts")):
            return ""
        answer = json.dumps(kept)
        return answer if len(cases.parse(answer)) else ""
    except UserError as error:
        raise MalformedTests(str(error)) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise MalformedTests(f"the tests are not valid JSON ({str(error).partition(';')[0][:120]}).") from None


def _decoded(value: Any, columns: Columns) -> Any:
    if _is_humaneval(columns) and value is get(columns, "test"):
        name = text(get(columns, "entry_point"))
        return {"asserts": [f"{value}\ncheck({name})"], "prelude": get(columns, "prompt"), "entry_point": name}
    return json.loads(text(value) or "null") if isinstance(value, str | bytes) else value


def _is_humaneval(columns: Columns) -> bool:
    return bool(get(columns, "entry_point")) and isinstance(get(columns, "test"), str)


def _plain(value: Any, columns: Columns) -> dict[str, Any]:
    if value is None or value == []:
        return {}
    if isinstance(value, list) and all(isinstance(item, str) for item in value):  # MBPP
        imports = "\n".join(get(columns, "test_imports") or [])  # in its sanitized edition
        return {"asserts": value, "setup": get(columns, "test_setup_code") or imports}
    if isinstance(value, list) and all(isinstance(item, dict) and {"input", "output"} <= set(item) for item in value):
        if text(get(columns, "starter_code")) or any(item.get("testtype") == "functional" for item in value):
            return {}  # calls whose arguments were flattened to text, which would be graded as standard input
        return {"inputs": [item["input"] for item in value], "outputs": [_only(item["output"]) for item in value]}
    if not isinstance(value, dict):
        raise UserError('the tests must be JSON such as {"inputs": ["1 2"], "outputs": ["3"]} or {"asserts": [...]}.')
    if value.get("functional"):  # LeetCode
        return {"asserts": [value["functional"]]}
    if value is get(columns, "public_tests") and {"input", "output"} <= set(value):  # CodeContests
        groups = [group for name in _CONTEST_TESTS if isinstance(group := get(columns, name), dict)]
        inputs = [item for group in groups for item in group.get("input", [])]
        outputs = [item for group in groups for item in group.get("output", [])]
        return {"inputs": inputs, "outputs": outputs}
    return value


def _skywork(tests: dict[str, Any]) -> dict[str, Any]:
    """Skywork's tests as asserts. One that only defines a function would pass any program, so its call is added."""
    entry_point = text(tests.get("entry_point"))
    given = tests.get("assert_case") or tests["test_code"]

    def called(test: str) -> str:
        calls = [f"{name}()" for name in re.findall(r"(?m)^def (test\w*)\(\)", test)]
        if re.search(r"(?m)^def check\(", test) and not re.search(r"(?m)^check\(", test):
            if not entry_point:
                raise UserError("the tests define check(), but have no entry_point to give it.")
            calls.append(f"check({entry_point})")
        return "\n".join([test, *calls])

    asserts = list(map(called, given if isinstance(given, list) else [given]))
    function = entry_point if entry_point.isidentifier() else ""
    return {"asserts": asserts, "prelude": tests.get("import_prefix"), "entry_point": function}


def _only(output: Any) -> Any:
    return output[0] if isinstance(output, list) and len(output) == 1 else output


def prompt(statement: str, columns: Columns, answer: str, instruct: bool) -> str:
    """The statement, what else a solver must know to meet the tests, and with `instruct` how to answer."""
    found = json.loads(answer)
    parts = [_fenced(statement) if statement == found.get("prelude") else statement.strip()]
    name = found.get("fn_name") or found.get("entry_point")
    starter = text(get(columns, "starter_code"))
    if starter not in statement:
        parts.append(f"{STARTER}\n{_fenced(starter)}")
    if "asserts" in found and get(columns, "test_list") and found["asserts"][0] not in statement:
        parts.append(f"{EXAMPLE}\n{_fenced(found['asserts'][0])}")
    if name and not re.search(rf"(def |`){re.escape(name)}\b", statement + starter):
        parts.append(f"{NAME} `{name}`.")
    if instruct and _FENCE not in statement:
        parts.append(FUNCTION_INSTRUCTION if name or "asserts" in found else STDIN_INSTRUCTION)
    return "\n\n".join(parts)


def _fenced(source: str) -> str:
    return f"```python\n{source.strip()}\n```"


def has_folders(name: str) -> bool:
    with storage.explained(storage.path(name)):
        return any(any(Path(name).expanduser().glob(f"{depth}question.txt")) for depth in ("", "*/", "*/*/"))


def folders(name: str) -> Rows:
    """APPS as its authors publish it: a folder for each problem, whose files become the columns of its Hub copy."""
    root = Path(name).expanduser()
    found = sorted(file.parent for file in root.rglob("question.txt"))
    if len(splits := sorted({str(folder.parent) for folder in found})) > 1:
        raise UserError(f"{name} holds several sets of problems. Name one: {', '.join(splits[:8])}.")
    for folder in found:
        files = [folder / file for file in ("question.txt", "input_output.json", "starter_code.py", "solutions.json")]
        with storage.explained(storage.path(folder)):
            try:
                row = {file.stem: file.read_text("utf-8-sig") if file.exists() else "" for file in files}
            except UnicodeDecodeError as error:
                raise UserError(f"A file in {folder} is not UTF-8 text. Save it as UTF-8.") from error
        yield Row(str(folder), {"problem_id": folder.name, **row})
