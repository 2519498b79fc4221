"""The scheduler against a make-believe cache that remembers which token sits in each cell."""

import collections

import hypothesis
import pytest
from hypothesis import strategies as st

from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.scheduler import Scheduler, fewest_pages


def simulate(groups, slots, spare_pages, page_size, horizon, calls=None, common=0):
    """`groups` is [(prompt length, [answer lengths])]. Checks every read, and returns the work that was done.

    With `calls` = (n, reply, delay) an answer calls a tool at every multiple of n tokens, and what was drawn past that
    is dropped. A reply of up to `reply` tokens comes up to `delay` dispatches later. Every other prompt begins with
    the same `common` tokens, and with `common` the horizon changes between dispatches.
    """
    limit = max(n for _, lengths in groups for n in lengths)
    queue, lengths = collections.deque(), []
    for q, (size, answers) in enumerate(groups):
        prompt = SharedPrompt([("prompt", q % 2 if i < common else q, i) for i in range(size)])
        queue.append([Draft(prompt, len(lengths) + g, limit) for g in range(len(answers))])
        lengths += answers
    drafts = [draft for group in queue for draft in group]
    pages = fewest_pages(max(size for size, _ in groups) + limit, page_size) + spare_pages
    scheduler, cells, work = Scheduler(queue, slots, pages, page_size, horizon), {}, collections.Counter()

    def cell(table, position):
        assert 0 < table[position // page_size] < pages
        return table[position // page_size], position % page_size

    due = {}
    while scheduler.running or scheduler.backlog or scheduler.parked:
        for draft in [draft for draft, time in due.items() if time <= work["dispatches"]]:
            del due[draft]
            reply = [("reply", draft.sample, len(draft.tokens) + i) for i in range(calls[1])]
            draft.tokens += reply[: lengths[draft.sample] - len(draft.tokens)]
            (scheduler.release if len(draft.tokens) == lengths[draft.sample] else scheduler.resume)(draft)
        if common:
            scheduler.horizon = horizon * (1 + work["dispatches"] % 3)
        plan = scheduler.plan()
        for piece in plan.pieces:
            cells.update({cell(piece.pages, piece.start + i): token for i, token in enumerate(piece.tokens)})
            work["prefilled"] += len(piece.tokens)
        for source, target in plan.copies:
            cells.update({(target, i): cells.get((source, i)) for i in range(page_size)})
        assert len(scheduler.running) <= slots
        work["dispatches"] += 1
        for draft in list(scheduler.running):
            before = len(draft.tokens)
            for _ in range(min(scheduler.budget(draft), lengths[draft.sample] - len(draft.tokens))):
                context = draft.prompt.tokens + draft.tokens
                cells[cell(draft.pages, draft.position)] = context[-1]
                assert [cells[cell(draft.pages, i)] for i in range(len(context))] == context
                draft.tokens.append(("answer", draft.sample, len(draft.tokens), work["dispatches"]))
                work["decoded"] += 1
            if calls and (end := (before // calls[0] + 1) * calls[0]) <= len(draft.tokens):
                del draft.tokens[end:]
                scheduler.park(draft)
                due[draft] = work["dispatches"] + draft.sample % (calls[2] + 1)
            elif len(draft.tokens) == lengths[draft.sample]:
                scheduler.release(draft)
    assert calls or work["decoded"] == sum(lengths)
    assert [len(draft.tokens) for draft in drafts] == lengths
    return work + collections.Counter(pauses=scheduler.pauses)


@hypothesis.settings(max_examples=500)
@hypothesis.given(
    groups=st.lists(st.tuples(st.integers(1, 12), st.lists(st.integers(1, 20), min_size=1, max_size=4)), min_size=1),
    slots=st.integers(1, 8),
    spare_pages=st.integers(0, 12),
    page_size=st.integers(1, 5),
    horizon=st.integers(1, 6),
    calls=st.none() | st.tuples(st.integers(1, 8), st.integers(0, 9), st.integers(0, 4)),
    common=st.integers(0, 12),
)
def test_every_answer_reads_its_own_context_and_ends(groups, slots, spare_pages, page_size, horizon, calls, common):
    simulate(groups, slots, spare_pages, page_size, horizon, calls, common)


@pytest.mark.parametrize("slots", [1, 8])
def test_the_full_pages_of_a_common_beginning_are_prefilled_once(slots):
    """Also where the prompt that first had them has long ended."""
    assert simulate([(15, [5] * 2)] * 6, slots, 100, 4, 2, common=10)["prefilled"] == 2 * 8 + 6 * (14 - 8)


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_a_prompt_is_prefilled_once(slots):
    assert simulate([(11, [5] * 4), (9, [7] * 4)], slots, 100, 4, 2)["prefilled"] == 10 + 8


def test_a_free_slot_is_refilled_while_a_long_answer_goes_on():
    assert simulate([(1, [12])] + [(1, [2])] * 6, 2, 100, 4, 1)["dispatches"] == 12


def test_answers_are_paused_when_pages_run_out():
    assert simulate([(2, [20] * 4)], 4, 2, 4, 2)["pauses"] > 0


def test_filling_the_slots_looks_at_each_answer_only_a_few_times(monkeypatch):
    looks, budget = [], Scheduler.budget
    monkeypatch.setattr(Scheduler, "budget", lambda self, draft: looks.append(draft) or budget(self, draft))
    scheduler = Scheduler(collections.deque([Draft(SharedPrompt([1]), i, 50)] for i in range(300)), 300, 1000, 4, 2)
    scheduler.plan()
    assert len(scheduler.running) == 300 and len(looks) <= 3 * 300


def test_each_running_answer_keeps_a_spare_page_from_newcomers():
    """Ten pages beside page 0: five answers take one each, and a sixth would leave four for five."""
    scheduler = Scheduler(collections.deque([Draft(SharedPrompt([1]), i, 50)] for i in range(9)), 9, 11, 4, 2)
    scheduler.plan()
    assert len(scheduler.running) == 5
