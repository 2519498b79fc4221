"""The measures of the comparison with TRL, and that the page shows the stored results. TRL itself does not run here."""

import needs
import numpy as np
import pytest

from study import page as study_page
from study import results
from study.peer import page, race, same_tokens
from study.peer.reward import ends_in


def test_the_gaps_are_the_largest_over_all_tokens_and_updates():
    ours = [{"logp": [[-1, -2], [-3]], "grad_norm": [0, 4]}, {"logp": [[-0.5]], "grad_norm": [10, 1]}]
    theirs = [{"logp": [[-1, -2.25], [-3]], "grad_norm": [0, 5]}, {"logp": [[-0.4]], "grad_norm": [8.5, 1]}]
    assert same_tokens.gaps_in_steps(ours, theirs) == pytest.approx({"logp": 0.25, "grad_norm": 0.2})


def test_weights_are_compared_by_their_change_and_not_by_their_size():
    def model(a, b):
        return {"a": np.array([1000.0 + a]), "b": np.array([[-500.0 + b]])}

    assert same_tokens.gap_in_change(model(0, 0), model(3, 5), model(3, 4)) == pytest.approx(1 / 5)
    assert same_tokens.gap_in_change(model(0, 0), model(0, 0), model(3, 4)) == pytest.approx(1)


@pytest.mark.parametrize(("text", "reward"), [("17 + 25 = 42.", 1), ("42 or 43", 0), ("142", 0), ("none", 0)])
def test_the_reward(text, reward):
    assert ends_in(text, "42") == reward


def test_the_page_shows_every_stored_comparison():
    known = results.read(needs.ROOT / "study/peer/results.jsonl")
    races = {f"seed {seed}{control}" for seed in race.SEEDS for control in ("", ", whole groups")}
    assert set(known) == {*same_tokens.CASES, *races}
    assert all(same_tokens.agrees(known[name]) == case.is_same for name, case in same_tokens.CASES.items())
    text = (needs.ROOT / "docs/study.md").read_text()
    assert study_page.filled(text, page.tables(known)) == text
