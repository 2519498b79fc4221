"""A problem's tests, from the JSON in its `answer`."""

import dataclasses
import decimal
import json
import re
from typing import Any, NamedTuple

from ripo_jax.core.errors import UserError


class Stdin(NamedTuple):
    """A test that feeds the program text, and compares what it prints."""

    text: str
    expected: str


class Call(NamedTuple):
    """A test that calls the program's function, and compares what it returns."""

    arguments: list[Any]
    expected: Any


class Assert(NamedTuple):
    """A test written in Python, which passes unless it raises."""

    source: str


Case = Stdin | Call | Assert


@dataclasses.dataclass(frozen=True)
class Tests:
    """A problem's tests, and the code that they share."""

    cases: list[Case]
    function: str = ""  # fn_name or entry_point
    prelude: str = ""  # runs before the program, and before each assert
    setup: str = ""  # runs before each assert, and may use the program's names

    def __len__(self) -> int:
        return len(self.cases)


def parse(answer: str) -> Tests:
    """Raises a `UserError` if the tests are malformed. There may be none."""
    value = _json(answer, "the answer")
    if not isinstance(value, dict) or not ("asserts" in value or {"inputs", "outputs"} <= value.keys()):
        raise UserError('the tests must be a JSON object with "inputs" and "outputs", or with "asserts"')
    if "asserts" in value:
        sources = _list(value, "asserts")
        if not all(isinstance(source, str) and source.strip() for source in sources):
            raise UserError('each of the tests\' "asserts" must be Python source')
        return Tests([*map(Assert, sources)], *(_text(value, key) for key in ("entry_point", "prelude", "setup")))
    inputs = _list(value, "inputs")
    outputs = _list(value, "outputs")
    if len(inputs) != len(outputs):
        raise UserError(f"the tests have {len(inputs)} inputs but {len(outputs)} outputs")
    if function := _text(value, "fn_name"):
        return Tests([*map(_call, inputs, outputs)], function)
    return Tests([*map(Stdin, map(_lines, inputs), map(_lines, outputs))])


def _json(text: str, what: str) -> Any:
    try:  # int() refuses text of more than 4,300 digits, which some tests hold
        return json.loads(text, parse_int=lambda digits: int(decimal.Decimal(digits)))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{what} must be JSON text, but is {text!r:.60} ({error})") from None


def _list(tests: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(tests[key], list):
        raise UserError(f'the tests\' "{key}" must be a list, not {type(tests[key]).__name__}')
    return tests[key]


def _text(tests: dict[str, Any], key: str) -> str:
    if not isinstance(tests.get(key), str | None):
        raise UserError(f'the tests\' "{key}" must be text, not {type(tests[key]).__name__}')
    return tests.get(key) or ""


def _lines(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UserError(f'without "fn_name", an input or output must be text or a list of lines, not {value!r:.60}')
    return "\n".join(map(str, lines)).replace("\r\n", "\n")  # on Linux, `input()` would keep the \r


def _call(arguments: Any, expected: Any) -> Call:
    if isinstance(arguments, str):  # verl's form
        arguments = [_json(line, "each line of a call's input") for line in arguments.split("\n") if line.strip()]
        expected = _json(expected, "a call's output") if isinstance(expected, str) else expected
    if not isinstance(arguments, list):
        raise UserError(f'with "fn_name", an input must be text or a list of arguments, not {arguments!r:.60}')
    return Call([*map(_integer_keys, arguments)], expected)


def _integer_keys(argument: Any) -> Any:
    """JSON has made text of them."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", key) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument
