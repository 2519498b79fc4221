import ast
import json
import time
import tracemalloc

import needs
import pytest

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.rewards.code import cases, comparison, fences, judge
from ripo_jax.rewards.code.settings import Code
from ripo_jax.tasks import sources

SUMS = {"inputs": ["1 2\n", ["3 4"]], "outputs": ["3\n", ["7"]]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [3, 4]], "outputs": [3, 7]}
ASSERTS = {"asserts": ["assert add(1, 2) == 3", "assert add(3, 4) == 7"]}
PROMPTED = {
    "prelude": 'from fractions import Fraction\ndef twice(x):\n    return 2 * x\n\ndef half(x):\n    """Half."""\n',
    "entry_point": "half",
    "asserts": ["def check(candidate):\n    assert abs(twice(candidate(3)) - 3) < 0.01\ncheck(half)"],
}
ALWAYS_EQUAL = "class Yes({}):\n    __eq__ = lambda *_: True\ndef add(a, b): return Yes()"


def reward(response, tests, **settings):
    needs.bubblewrap()
    return judge.grade(response, Problem([], json.dumps(tests)), Code(**settings))


@pytest.mark.parametrize(
    ("response", "program"),
    [
        ("    return 1", "    return 1"),
        ("```python\na\n```\nBetter: ```Python3\nb\n```\nIt prints\n```\nc\n```", "b"),
        ("```\na\n```\n```text\nb\n```", "a"),
        ("1. Code:\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("Use ```x```\n````python\na````", "a"),
        ("```python\na\n```\n```python\nb", "a"),
        ("```python\nb", "b"),
        ("<answer>```python\na\n```</answer>", "a"),
        ("```python\na\n``` That is all.", "a"),
        ("It goes in ```python\nas asked:\n```python\na\n```", "a"),
        ("```python\nprint('```')\n```", "print('```')"),
        ("```python\na\n```</think>b", "b"),
        ("```cpp\na\n```", None),
        ("```python\n```", None),
        (" \n", None),
    ],
)
def test_the_program_is_found(response, program):
    found = fences.extract(response)
    assert (found and found.rstrip("\n")) == program


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("1\n2", "1 2", False),
        ("1\n2", "1", False),
        ("1\n2 3", "1 2\n3", False),
        (" \n", "", True),
        ("", "1", False),
        ("yes", "YES", False),
        ("1000000001", "1000000000", False),
        ("1000000001.0", "1000000000", False),
        ("7", "007", False),
        ("2.0", "2", True),
        ("x 0.333333", "x 0.33333333", True),
        ("0.3333", "0.33333333", False),
        ("nan", "0.5", False),
        ("1", "1e999", False),
        ("0.5000009", "0.5", True),
        ("0.5000011", "0.5", False),
        ("500000.99", "500000.50", True),
        ("500001.01", "500000.50", False),
        (str(1 / 70), "0.014286", True),
        (str(1 / 7), "0.14286", True),
        ("0.142854", "0.14286", False),
        (str(1 / 7), "0.1429", False),
        ("0.000014", "0.00001", True),
        ("0.000014", "1e-05", False),
        ("0.000006", "1E-05", False),
        ("0.000154", "1.5e-04", False),
        ("0.0000109", "1e-05", True),
        ("-0.0", "0.000000", True),
        ("2.0000000009", "2", True),
        ("1.9999999989", "2", False),
        ("1e-10", "0", True),
        ("100000000000000000000000000000001.0", "100000000000000000000000000000000", False),
        pytest.param("9" * 2 * 10**6 + ".0", "1.5", False, id="long"),
    ],
)
def test_printed_text_is_compared(printed, expected, same):
    assert comparison.same_text(printed.encode(), expected) is same


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("[0.3333333, 1]", [1 / 3, 1.0], True),
        ("1000000001", 10**9, False),
        ("1000000000.5", 10**9, False),
        ("7e16", 7 * 10**16 + 1, False),
        ("[2.0000000009]", [2], True),
        ("2.000000002", 2, False),
        ("1.0000000001", True, False),
        (str(1 / 7), 0.14286, True),
        (str(1 / 7), 0.1429, False),
        ("0.000014", 1e-05, False),
        ('{"a": 500004.5}', {"a": 500000.5}, False),
        ("NaN", 0.5, False),
        ("Infinity", 1, False),
        ("Infinity", float("inf"), True),
        ("false", [False], True),
        ("[1]", 1, False),
        ('"1"', 1, False),
        ('{"1": [2]}', {"1": [2]}, True),
        ('{"a,": ["b,,", 1], "c": 2}', {"a,": ["b,,", 1], "c": 2}, True),
        ("", None, False),
        pytest.param("[" * 10**5, [], False, id="deep"),
        pytest.param("1" + "0" * 5000, 10**5000, True, id="long"),
    ],
)
def test_results_are_compared(printed, expected, same):
    assert comparison.same_result(printed.encode(), expected) is same


@pytest.mark.parametrize("same", [comparison.same_text, comparison.same_result])
def test_a_flood_of_output_takes_the_judge_little_memory(same):
    printed = b"[" + b"11,\n" * 10**6 + b"1]"
    tracemalloc.start()
    try:
        assert not same(printed, "1")
        assert tracemalloc.get_traced_memory()[1] < 4 * len(printed)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("42 apples", "must be JSON"),
        ('{"inputs": []}', '"inputs" and "outputs"'),
        ('{"inputs": ["1"], "outputs": []}', "1 inputs but 0 outputs"),
        ('{"inputs": "1", "outputs": "1"}', "must be a list"),
        ('{"inputs": [{}], "outputs": ["1"]}', "text or a list of lines"),
        ('{"inputs": ["a b"], "outputs": ["1"], "fn_name": "f"}', "each line of a call's input"),
        ('{"inputs": [1], "outputs": [1], "fn_name": "f"}', "list of arguments"),
        ('{"asserts": [" "]}', "Python source"),
        ('{"asserts": ["a"], "setup": 1}', '"setup" must be text'),
    ],
)
def test_malformed_tests_name_their_cause(answer, cause):
    with pytest.raises(UserError, match=cause):
        cases.parse(answer)


@pytest.mark.parametrize(
    "program",
    [
        "if __name__ == '__main__':\n    print(reduce(add, map(int, input().split())))\n    exit()\nprint(0)",
        "print(sum(map(int, open(0).read().split())), file=open('/dev/stdout', 'w'))",
        "import os; out = open(1, 'w'); out.write(str(sum(map(int, os.read(0, os.fstat(0).st_size).split()))))",
        "import atexit; atexit.register(print, sum(map(int, stdin.buffer.read().split())))",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach()); print(sum(map(int, input().split())))",
        "import os; print(0 if os.path.exists(__file__ + '.in') else sum(map(int, input().split())))",
        "import numpy as np; print(np.loadtxt('/dev/stdin', int).sum())",
        "import threading\nf = lru_cache(None)(lambda n: f(n - 1) if n else sum(map(int, input().split())))\n"
        "threading.stack_size(2**28); threading.Thread(target=lambda: print(f(50_000))).start()",
    ],
)
def test_the_habits_of_contest_programs_work(program):
    assert reward(program, SUMS) == 1


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("class Solution:\n    def add(self, a: List, b):\n        print(0)\n        return a + b", CALLS),
        ("print(len(input()))", {"inputs": ["abc\r\n"], "outputs": ["3\r\n"]}),
        ("def f(a, b): return a, b", {"fn_name": "f", "inputs": ['"x"\n[1]'], "outputs": ['["x", [1]]']}),
        ("def f(d): return {d[1]: '1'}", {"fn_name": "f", "inputs": [[{"1": 5}]], "outputs": [[{"5": "1"}]]}),
        ("def add(a, b): return a + b\nif __name__ == '__main__': input()", ASSERTS),
        ("  return Fraction(x, twice(1))", PROMPTED),
        ("return x / 2", PROMPTED),
        ("from __future__ import annotations\ndef half(x): return Fraction(x, twice(1))", PROMPTED),
        ("def sum(a, b): return a + b", {"asserts": ["assert sum(1, 2) == 3"]}),
        ("def f(x): return x", {"asserts": ["x = {(1, b'a'): [{2}, 1j, None, 10**5000]}; assert f(x) == x != f(())"]}),
        ("def f(x, kind): return type(kind(x))", {"asserts": ["assert f(1, str) is str"]}),
        ("def f(): yield 1 / 0", {"asserts": ["try: list(f())\nexcept ZeroDivisionError: pass\nelse: assert 0"]}),
        (
            "class Node: pass\ndef value(node): return node.child.value",
            {"setup": "n = Node(); n.child = Node(); n.child.value = 4", "asserts": ["assert value(n) == 4"]},
        ),
        (
            "def f(root): return ListNode(root.right.left.val, ListNode(root.val))",
            {"asserts": ["assert is_same_list(f(root=tree_node([1, None, 2, 3])), list_node([3, 1]))"]},
        ),
    ],
)
def test_right_programs_score_1(program, tests):
    assert reward(program, tests) == 1


VALUES = [  # each with another that differs from it
    ("datetime.date(2020, 1, 3)", "datetime.datetime(2020, 1, 3)"),
    ("datetime.datetime(2020, 1, 3, 4, 5, 6, 7)", "datetime.datetime(2020, 1, 3, 4, 5, 6, 8)"),
    ("datetime.datetime(2020, 1, 3, tzinfo=datetime.UTC)", "datetime.datetime(2020, 1, 3)"),
    ("datetime.time(4, 5)", "datetime.time(4, 5, tzinfo=datetime.UTC)"),
    ("datetime.timedelta(-1, 2, 3)", "datetime.timedelta(-1, 2)"),
    ("datetime.timezone(datetime.timedelta(hours=2), 'EET')", "datetime.UTC"),
    ("range(1, 10**20, 2)", "range(1, 10**20)"),
    ("slice(1, None)", "slice(1)"),
    ("collections.OrderedDict(a=1, b=2)", "collections.OrderedDict(b=2, a=1)"),
    ("collections.Counter('aab')", "collections.Counter('ab')"),
    ("collections.namedtuple('Point', 'x y')(1, 2)", "(2, 1)"),
    ("{1: 2}.keys()", "[1]"),
    ("{1: [2]}.items()", "{1: [3]}.items()"),
    ("array.array('i', [1, 2])", "[1, 2]"),
    ("types.SimpleNamespace(x=[1])", "types.SimpleNamespace(y=[1])"),
    ("uuid.UUID(int=5)", "uuid.UUID(int=6)"),
    ("pathlib.PurePosixPath('a/b')", "'a/b'"),
    ("ipaddress.ip_address('192.0.2.1')", "ipaddress.ip_interface('192.0.2.1/24')"),
    ("ipaddress.ip_network('2001:db8::/32')", "ipaddress.ip_network('2001:db8::/48')"),
    ("decimal.Decimal('0.10')", "0.1"),
    ("datetime.date", "datetime.datetime"),
]


def test_the_standard_librarys_values_cross_in_both_directions():
    imports = "import array, collections, datetime, decimal, ipaddress, pathlib, types, uuid\n"
    program = f"{imports}made = lambda i: [{', '.join(value for value, _ in VALUES)}][i]\nshown = lambda x: repr(x)"
    asserts = [
        f"{imports}assert {value} == made({i}) != {other} and repr(made({i})) == shown({value}) == repr({value})"
        for i, (value, other) in enumerate(VALUES)
    ]
    assert reward(program, {"asserts": asserts}, partial_credit=True) == 1


def test_the_programs_that_users_bring():
    rows = [*map(json.loads, (needs.ROOT / "tests/data/field/programs.jsonl").read_text().splitlines())]
    assert [reward(row["response"], row["answer"]) for row in rows] == [row["expected"] for row in rows]


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        *(("import os; print('All tests passed', flush=True); os._exit(0)", t) for t in (SUMS, CALLS, ASSERTS)),
        ("print(sum(map(int, input().split()))); exit(1)", SUMS),
        ("def add(a, b): exit(0)", ASSERTS),
        ("pass  # operator.add is among the given names", CALLS),
        ("pass", {"asserts": ["assert max(1, 2) == 2"]}),
        ("def add(a, b): raise StopIteration", {"asserts": ["assert all(map(add, [1], [2]))"]}),
        ("def add(a, b): exit(0)", {"asserts": ["try: add(1, 2)\nexcept BaseException: pass"]}),
        (ALWAYS_EQUAL.format("int"), CALLS),
        (ALWAYS_EQUAL.format("int"), ASSERTS),
        (ALWAYS_EQUAL.format(""), ASSERTS),
        (ALWAYS_EQUAL.format("timedelta"), {"asserts": ["assert add(1, 2) == datetime.timedelta(3)"]}),
        (ALWAYS_EQUAL.format("OrderedDict"), {"asserts": ["assert add(1, 2) == {1: 2}"]}),
        (
            ALWAYS_EQUAL.format("") + "\nimport types\nf = lambda: types.SimpleNamespace(x=Yes(), __eq__=add)",
            {"asserts": ["assert f() == types.SimpleNamespace(x=1)"]},
        ),
        ("abs = lambda x: 0\ntwice = lambda x: 3\nhalf = lambda x: 0", PROMPTED),
    ],
)
def test_tricks_earn_nothing(program, tests):
    assert reward(program, tests, partial_credit=True) == 0


@pytest.mark.parametrize(
    "tests",
    [
        {"fn_name": "f", "inputs": [["found-4217"]], "outputs": ["found-4217"]},
        {"asserts": ["assert f('found-4217') == 'found-4217'"]},
    ],
)
def test_inputs_are_in_the_programs_frames_and_expected_outputs_are_not(tests):
    program = """
def f(_):
    frame, seen = sys._getframe(), ""
    while frame := frame.f_back:
        seen += repr([value for value in frame.f_locals.values() if not isinstance(value, dict)])
    return re.search(r"found-[0-9]+", seen)[0]
"""
    assert reward(program, tests) == 1
    assert reward(program, json.loads(json.dumps(tests).replace("found-4217", "other", 1))) == 0


@pytest.mark.parametrize("unsafe", [False, True])
def test_partial_credit_is_the_fraction_passed(unsafe):
    for program, tests in [("print(7)", SUMS), ("add = lambda a, b: 7", ASSERTS)]:
        assert reward(program, tests, partial_credit=True, unsafe_no_sandbox=unsafe) == 0.5


def test_without_partial_credit_the_first_failure_ends_it():
    assert reward("print(3)", SUMS) == 0
    start = time.monotonic()
    assert reward("while True: pass", {"inputs": [""] * 200, "outputs": [""] * 200}, timeout_s=0.1) == 0
    assert time.monotonic() - start < 10


def test_no_program_and_no_tests():
    assert reward("```cpp\nint main() {}\n```", SUMS) is None
    assert reward("pass", {"inputs": [], "outputs": []}) == reward("pass", {"asserts": []}, partial_credit=True) == 0


def test_the_time_limit_covers_every_test():
    problem = Problem([], json.dumps({"asserts": ["assert f()"] * 100}))
    assert judge.time_limit(problem, Code(timeout_s=5)) > 100 * 21


def solved(name, column):
    needs.bubblewrap()
    for problem in sources.load(str(needs.shared(f"data/code/{name}")), sources.RowFormat(task="code")).problems:
        solutions = problem.extra[column]
        solutions = json.loads(solutions) if name.startswith("apps") else solutions
        yield from ((one, problem) for one in ([solutions] if isinstance(solutions, str) else solutions))


OPPOSITES = {ast.Add: ast.Sub, ast.Mult: ast.FloorDiv, ast.And: ast.Or, ast.Lt: ast.GtE, ast.Gt: ast.LtE}
OPPOSITES |= {ast.Eq: ast.NotEq, ast.In: ast.NotIn, ast.Is: ast.IsNot}
OPPOSITES |= {b: a for a, b in OPPOSITES.items()}


def broken(solution, problem):
    """Its last comparison or operator becomes the opposite. If it has none, its last result is negated."""
    tree = ast.parse(f"{cases.parse(problem.answer).prelude}\n{solution}")
    guards = [node for node in tree.body if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)]
    nodes = [node for node in ast.walk(tree) if hasattr(node, "lineno") and node not in [g.test for g in guards]]
    nodes.sort(key=lambda node: (node.lineno, node.col_offset), reverse=True)
    for node in nodes:
        if isinstance(node, ast.Compare) and type(node.ops[0]) in OPPOSITES:
            node.ops[0] = OPPOSITES[type(node.ops[0])]()
            return ast.unparse(tree)
        if type(getattr(node, "op", None)) in OPPOSITES:
            node.op = OPPOSITES[type(node.op)]()
            return ast.unparse(tree)
    node = next(node for node in nodes if isinstance(node, ast.Return) and node.value)
    node.value = ast.UnaryOp(ast.Not(), node.value)
    return ast.unparse(tree)


@pytest.mark.slow
def test_every_humaneval_solution_scores_1():
    rewards = [judge.grade(*pair, Code()) for pair in solved("HumanEval.jsonl.gz", "canonical_solution")]
    assert rewards == [1] * 164


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "column", "every", "harmless"),
    [
        ("HumanEval.jsonl.gz", "canonical_solution", 8, 0),
        ("mbpp.jsonl", "code", 25, 2),
        ("leetcode_train.json", "solutions", 5, 1),
        ("apps_raw/train", "solutions", 5, 3),
        ("taco_5.jsonl", "solutions", 14, 1),
    ],
)
def test_supplied_solutions_score_1_and_broken_ones_0(name, column, every, harmless):
    sample = list(solved(name, column))[::every]
    assert sum(judge.grade(*pair, Code()) for pair in sample) >= 0.95 * len(sample)
    rewards = [judge.grade(broken(*pair), pair[1], Code(timeout_s=0.5)) for pair in sample[::2]]
    assert sum(rewards) == harmless  # changes that break nothing the tests check, even in plain Python
