"""docs/migrating.md names only keys and objectives that exist, and its reward adapters work."""

import json
import re

import needs
import pytest

from ripo_jax import config, objectives
from ripo_jax.rewards.grading import Grade, Grader, Reward
from ripo_jax.tasks import sources
from ripo_jax.tasks.row_format import RowFormat

PAGE = (needs.ROOT / "docs/migrating.md").read_text()
DEFAULTS = config.Config().flat()

THEIR_REWARDS = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    score = float(solution_str == ground_truth)
    return {"score": score * extra_info["weight"]} if data_source == "weighted" else score


def reward_func(prompts, completions, answer, weight, **others):
    assert prompts == [[{"role": "user", "content": "3 + 4?"}]]
    rows = zip(completions, answer, weight, strict=True)
    return [scale * (turns[0]["content"] == gold) if scale else None for turns, gold, scale in rows]
"""
PROMPT = [{"role": "user", "content": "3 + 4?"}]


def ours(heading):
    """The cells of the column "Here" in that section's table."""
    section = PAGE.split(f"\n## {heading}")[1].split("\n## ")[0]
    header, _, *rows = [line.split("|") for line in section.splitlines() if line.startswith("|")]
    assert rows
    return [row[header.index(" Here ")] for row in rows]


def problems(folder, rows, **layout):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return sources.load(str(folder / "rows.jsonl"), RowFormat(task="adapters.py:own", **layout)).problems


def grades(folder, adapter, rows):
    """Of a right and a wrong answer to each row, through the workers that a run uses."""
    (folder / "adapters.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    (folder / "my_rewards.py").write_text(THEIR_REWARDS)
    with Grader(Reward(f"{folder}/adapters.py:{adapter}"), 1) as grader:
        return [grader.submit(response, problem).result() for problem in problems(folder, rows) for response in "78"]


def test_every_key_exists():
    known = {*DEFAULTS, *(f"objective.{key}" for name in objectives.NAMES for key in objectives.defaults(name))}
    sections = "|".join({key.split(".")[0] for key in DEFAULTS})
    anywhere = set(re.findall(rf"`(?:--config\.)?((?:{sections})\.\w+)", PAGE))
    in_table = set(re.findall(r"`(.+?)`", "".join(ours("Keys"))))
    assert anywhere - in_table
    assert (anywhere | in_table) - known == set()


def test_our_defaults_are_the_configs():
    stated = {key: float(value) for key, value in re.findall(r"`([\w.]+)` \((.+?)\)", "".join(ours("Keys")))}
    assert stated
    assert stated == {key: DEFAULTS[key] for key in stated}


@pytest.mark.parametrize("cell", ours("Losses"))
def test_every_objective_exists_and_takes_its_keys(cell):
    words = " ".join(re.findall(r"`(.+?)`", cell)).split()
    params = dict(word.split("=") for word in words if "=" in word)
    names = [word for word in words if "=" not in word]
    assert names
    for name in names:
        objectives.make(name, **params)  # refuses an unknown name, key or value, and a key with no effect


def test_the_verl_adapter_takes_a_number_or_a_dict(tmp_path):
    row = {"prompt": PROMPT, "reward_model": {"style": "rule", "ground_truth": "7"}}
    rows = [row | {"data_source": "plain"}, row | {"data_source": "weighted", "extra_info": {"weight": 0.5}}]
    assert grades(tmp_path, "from_verl", rows) == [Grade(1.0), Grade(0.0), Grade(0.5), Grade(0.0)]


def test_the_trl_adapter_passes_columns_and_none_is_left_out(tmp_path):
    rows = [{"prompt": PROMPT, "answer": "3 + 4 = 7\n#### 7", "weight": weight} for weight in (2, 0)]
    right, wrong, *unscored = grades(tmp_path, "from_trl", rows)
    assert (right, wrong) == (Grade(2.0), Grade(0.0))
    assert [grade.status for grade in unscored] == ["left_out", "left_out"]


def test_a_dotted_answer_column_keeps_the_original_gold(tmp_path):
    column, gold = re.search(r"`task\.answer_column=(.+?)`", PAGE)[1], {"ground_truth": {"target": 7}}
    rows = [{"prompt": PROMPT, "reward_model": gold}]
    assert problems(tmp_path, rows)[0].extra == {}
    assert problems(tmp_path, rows, answer_column=column)[0].extra == {"reward_model": gold}
