"""Windows and mixtures of experts in the sampler, against an uncached pass."""

import jax
import numpy as np
import pytest
import tiny
import twins
from test_sampler import LIMIT, PROMPTS, SAMPLING, SIZES, assert_scored_as_by_the_twin, generate, sampler, tokens

from ripo_jax.sampler import drafts
from ripo_jax.sampler.ending import Ending
from ripo_jax.sampler.scheduler import fewest_pages
from ripo_jax.sampler.speculation import Speculation

PROPOSING = {"speculation": Speculation((3,)), "slots": 8}


def assert_routed_as_by_the_twin(model, prompts, answers):
    expected = np.asarray(twins.routes(model, twins.padded(prompts, [a.tokens for a in answers], LIMIT)[0]))
    for prompt, answer, own in zip(prompts, answers, expected, strict=True):
        assert len(answer.routes.prompt) == len(prompt) - 1 and len(answer.routes.answer) == len(answer.tokens)
        assert answer.routes.answer.dtype == np.uint8
        np.testing.assert_array_equal(np.concatenate(answer.routes), own[: len(prompt) - 1 + len(answer.tokens)])


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3", PROPOSING | {"siblings": 4}),
        ("gemma3", {"mesh": (1, 2, 2), "slots": 6, "tensor": 2, "unrolled": True}),
        ("olmo3", PROPOSING | {"mesh": (1, 2, 2), "tensor": 2}),
        pytest.param("mistral", PROPOSING, marks=pytest.mark.slow),
        pytest.param("smollm3", PROPOSING, marks=pytest.mark.slow),
        ("qwen3_moe", PROPOSING | {"pages": fewest_pages(SIZES.max_tokens, SIZES.page_size)}),
        ("qwen3_moe", {"mesh": (1, 2, 2), "slots": 6, "tensor": 2, "spread": 2, "unrolled": True}),
        ("qwen3_moe", {"mesh": (1, 2, 2), "slots": 3, "spread": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_speculation_pauses_and_meshes_change_no_answer(family, change, tmp_path):
    folder = tiny.write_model(tmp_path, **tiny.FAMILIES[family])
    model = tiny.load(folder)
    answers = generate(tiny.load(folder, tiny.mesh(*change.get("mesh", ()))), **change)
    assert max(map(len, tokens(answers))) > 3 * (model.arch.window or 7)
    assert tokens(answers) == tokens(generate(model, slots=8))
    assert_scored_as_by_the_twin(model, answers)
    if model.arch.experts:
        assert_routed_as_by_the_twin(model, [prompt for prompt in PROMPTS for _ in range(4)], answers)


def test_replicas_that_share_the_experts_hold_a_part_each(tmp_path):
    arch = tiny.load(tiny.write_model(tmp_path, **tiny.MIXTURE)).arch
    held = sampler(arch, mesh=(1, 2, 2), tensor=2, spread=2).replicas.abstract.weights
    assert [held[name].sharding.shard_shape(held[name].shape) for name in ("up", "q")] == [(2, 2, 12, 32), (2, 16, 32)]


class Interrupting(Ending):
    """Cuts each answer to 6 tokens, and resumes it with a reply of 7."""

    def __init__(self):
        super().__init__(())
        self.waiting, self.replied = [], set()

    def advance(self, draft, new):
        if draft in self.replied or len(draft.tokens) < 6:
            return super().advance(draft, new)
        draft.cut(6)
        self.waiting.append(draft)
        return "parked"

    def unparked(self, wait):
        come, self.waiting = self.waiting, []
        for draft in come:
            draft.append([3, 9, 4, 4, 11, 5, 6], [0.0] * 7, [0.0] * 7)
        self.replied.update(come)
        return [(draft, "running") for draft in come]


def test_routes_cover_a_carried_beginning_and_a_tool_s_reply(tmp_path):
    model = tiny.load(tiny.write_model(tmp_path, **tiny.FAMILIES["qwen3_moe"]))
    lists = drafts.blank(PROMPTS, 4, 20, 8)
    for group in lists:
        group[1].append([7, 8, 9], [0.0] * 3, [0.0] * 3)
    for _ in sampler(model.arch, SAMPLING, slots=8).stream(model, lists, jax.random.key(0), Interrupting()):
        pass
    answers = [draft.episode() for group in lists for draft in group]
    assert {len(answer.tokens) for answer in answers} == {20}
    assert_routed_as_by_the_twin(model, [prompt for prompt in PROMPTS for _ in range(4)], answers)
