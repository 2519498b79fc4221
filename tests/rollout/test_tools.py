"""Answers of several turns: the engine against a plain loop, then a user's tool through the trainer."""

import concurrent.futures
import dataclasses
import functools
import itertools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny
import twins

from ripo_jax import config
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.environments.own_tool import OwnTool
from ripo_jax.environments.tool import Reply
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.rollout.turns import WithTool
from ripo_jax.sampler import drafts
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.scheduler import fewest_pages
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.sampler.speculation import Speculation
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import loop

ONE = jax.devices()[:1]
SAMPLING = Sampling(tiny.VOCAB, (tiny.EOS, tiny.END))
SIZES = Sizes(tensor=1, slots=8, pages=200, page_size=4, max_tokens=48, prefill_rows=4, passes=5)
LIMITS = config.ToolUse("echo", max_calls=3, turn_tokens=7, reply_tokens=4)
PROMPTS, SIZE, LIMIT, KEY = [[0], [0, 3, 4, 5, 6], [0, 7, 8, 9, 10, 11, 12]], 16, 26, jax.random.key(0)
STOPS = ("a", "\n", *(f"{i}{j}" for i in range(5) for j in range(10)))  # inside the token ab; one token; two tokens


class Echo:
    """It gives back the turn's digits. A line break ends the answer, and so does a stop token after an even length."""

    stops = STOPS

    def wants_reply(self, turn):
        return "\n" not in turn and (any(stop in turn for stop in STOPS) or len(turn) % 2 == 1)

    def reply(self, turn, problem):
        future = concurrent.futures.Future()
        future.set_result(Reply("".join(filter(str.isdigit, turn)) * 2, "<s>", "="))
        return future


@pytest.fixture(scope="module")
def model(model_dir):
    return tiny.load(model_dir)


@pytest.fixture(scope="module")
def tokenizer(model_dir):
    return Tokenizer(ModelFiles(str(model_dir)))


@functools.cache
def sampler(arch, mesh=(), proposals=0, **changes):
    sizes = dataclasses.replace(SIZES, **changes)
    return Sampler(arch, tiny.mesh(*mesh), np.float32, SAMPLING, sizes, speculation=Speculation((proposals,)))


def stream(model, tokenizer, tool, **changes):
    engine = sampler(model.arch, **changes)
    lists = drafts.blank(PROMPTS, SIZE, LIMIT, engine.sizes.slots)
    turns = WithTool(tool, LIMITS, tokenizer)
    for draft in itertools.chain(*lists):
        turns.begin(draft, problem=draft.number)
    for ended in engine.stream(model, lists, KEY, turns):
        yield [(draft.number, turns.episode(draft)) for draft in ended]


def answers_of(batches):
    found = dict(itertools.chain(*batches))
    return [found[number] for number in range(len(PROMPTS) * SIZE)]


@jax.jit
def draw(model, row, position, number):
    logits = twins.logits(model, row[None])[0, position].at[tiny.VOCAB :].set(-1e30)
    return SAMPLING.draw(logits, jax.random.fold_in(jax.random.fold_in(KEY, number), position))[:2]


def plain_episode(model, number):  # noqa: RET503
    """A token at a time, with no cache. Returns (token, log-prob or None) pairs and why it ended."""
    prompt, written, tool = PROMPTS[number // SIZE], [], Echo()
    for calls in itertools.count():
        turn, stopped = "", False
        for _ in range(min(LIMITS.turn_tokens, LIMIT - len(written))):
            context = prompt + [token for token, _ in written]
            token, logp = draw(model, np.pad(context, (0, 40 - len(context))), len(context) - 1, number)
            written.append((int(token), float(logp)))
            if closed := int(token) in SAMPLING.stop_ids:
                break
            turn += tiny.TOKENS[token]
            if stopped := any(stop in turn for stop in STOPS):
                break
        if not tool.wants_reply(turn):
            return written, "eos" if closed else "stop" if stopped else "cut"
        reply = ["<s>", *tool.reply(turn, None).result().text[: LIMITS.reply_tokens], "="]
        if calls == LIMITS.max_calls or len(written) + len(reply) >= LIMIT:
            return written, "eos" if closed else "no calls" if calls == LIMITS.max_calls else "no room"
        written += [(tiny.TOKENS.index(token), None) for token in reply]


@pytest.fixture(scope="module")
def expected(model):
    episodes = [plain_episode(model, number) for number in range(len(PROMPTS) * SIZE)]
    assert {why for _, why in episodes} == {"eos", "stop", "cut", "no calls", "no room"}
    return episodes


def assert_as_expected(answers, expected):
    for answer, (written, why) in zip(answers, expected, strict=True):
        assert answer.tokens.tolist() == [token for token, _ in written]
        assert answer.mask.tolist() == [logp is not None for _, logp in written]
        np.testing.assert_allclose(answer.logp, [logp or 0 for _, logp in written], atol=1e-4)
        assert answer.finished == (why in ("eos", "stop"))


@pytest.mark.parametrize(
    "change", [{}, {"pages": fewest_pages(48, 4)}, {"mesh": (1, 2, 1), "passes": 2, "proposals": 3}], ids=str
)
def test_episodes_are_those_of_a_plain_loop(model_dir, tokenizer, expected, change):
    model = tiny.load(model_dir, tiny.mesh(*change.get("mesh", ())))
    assert_as_expected(answers_of(stream(model, tokenizer, Echo(), **change)), expected)
    counts = sampler(model.arch, **change).counts
    assert (counts["pauses"] > 0) == ("pages" in change)
    assert (counts["drawn_tokens"] > counts["answer_passes"]) == ("proposals" in change)


def test_decoding_goes_on_from_the_cache(model, tokenizer):
    """Of a reply and the token before it, all but the reply's last token is prefilled; a prompt, once for 8 slots.

    The second 8 answers to a prompt find its full pages.
    """
    answers = answers_of(stream(model, tokenizer, Echo()))
    prompts = sum(len(prompt) - 1 + (len(prompt) - 1) % SIZES.page_size for prompt in PROMPTS)
    assert sampler(model.arch).counts["prefill_tokens"] == prompts + sum((~a.mask).sum() for a in answers)


def test_all_other_answers_end_while_one_waits_for_its_tool(model, tokenizer, expected):
    held, ended = [], []

    class Slow(Echo):
        def reply(self, turn, number):
            if held:
                return super().reply(turn, number)
            held.extend([concurrent.futures.Future(), super().reply(turn, number).result()])
            return held[0]

    for batch in stream(model, tokenizer, Slow()):
        ended += batch
        if len(ended) == len(expected) - 1 and not held[0].done():
            held[0].set_result(held[1])
    assert_as_expected(answers_of([ended]), expected)


TOOLS = """
import time

def calculator(text, problem):
    return eval(text)

def lonely(text):
    return text

class Secret:
    opening, closing, before, after = "a", "b", "", ""

    def __call__(self, text, problem):
        return problem.answer

class Broken(Secret):
    after = "="

    def __call__(self, text, problem):
        raise OSError("12")

def last_digit(response, problem):
    return response.endswith(problem.answer)
"""


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path / "tools.py"


def test_a_function_is_called_by_its_name_and_its_faults_are_replies(tools):
    def reply(text):
        return tool.reply(f"<calculator>1 So <calculator>{text}</calculator>\n", Problem([], "")).result()

    with OwnTool(f"{tools}:calculator", 1, 1.0, 1.0) as tool:
        assert tool.stops == ("</calculator>",) and not tool.wants_reply("<calculator>1")
        assert (
            reply("1/0").text == "Error: ZeroDivisionError: division by zero" and "tools.py:5" in reply("1/0").failure
        )
        assert reply("time.sleep(99)").text == "Error: it took more than 1 s"
        assert reply("6*7") == Reply("42", "<result>", "</result>")


@pytest.mark.parametrize(
    ("name", "message"),
    [("{}:nothing", "no function nothing"), ("{}:lonely", "too many positional"), ("serch", "must be search or file")],
)
def test_a_bad_tool_is_refused_at_the_start(settings, tools, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        loop.train(settings(tool__name=name.format(tools)), tmp_path / "run", devices=ONE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("objective", ["ripo", "disco"])
def test_the_trainer_scores_what_the_sampler_drew_and_the_reward_reads_only_that(settings, tools, tmp_path, objective):
    run = settings(
        objective, tool__name=f"{tools}:Broken", task__eval=str(tmp_path / "problems.jsonl"), eval__samples=1
    )
    run = dataclasses.replace(run, tool=dataclasses.replace(run.tool, reply_tokens=3))
    for step, row in enumerate(loop.train(run, tmp_path / "run", devices=ONE), 1):
        records = tiny.rollouts(tmp_path / "run", step)
        assert row["logp_gap"] < 1e-4 and row["grad_norm"] > 0
        assert row["tool_errors"] >= row["tool_calls"] * len(records) > 0
        assert [record["reward"] for record in records] == [len(record["response"]) % 2 for record in records]
        for record in (record for record in records if "transcript" in record):
            assert "b  1=" in record["transcript"] and "b  1=" not in record["response"]
    assert tiny.rows(tmp_path / "run/eval.jsonl")[0]["settings"]["tool.reply_tokens"] == 3


@pytest.mark.slow
def test_a_tiny_model_learns_to_call_a_tool_whose_reply_it_needs(tools, tmp_path):
    """The ten problems have one prompt, so no policy can score above 1/10 without the tool.

    With small layers a tied model repeats its last token a third of the time, which gives the learning a start.
    """
    model = tiny.write_model(tmp_path / "model")
    scale = {"embed": 0.5, "norm": 1.0, "": 0.1}
    tensors = {k: w * next(scale[s] for s in scale if s in k) for k, w in tiny.random_tensors(tiny.CONFIG).items()}
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    (tmp_path / "secrets.jsonl").write_text("".join(json.dumps({"prompt": "+", "answer": n}) + "\n" for n in range(10)))
    changes = {"steps": 30, "rollout__prompts": 10, "rollout__group_size": 24, "rollout__max_new_tokens": 3}
    changes |= {"task__train": str(tmp_path / "secrets.jsonl"), "task__reward": f"{tools}:last_digit"}
    changes |= {"train__minibatch_prompts": 10, "train__microbatch_tokens": 256, "train__learning_rate": 5e-3}
    run = tiny.run_config(model, tmp_path, tool__name=f"{tools}:Secret", rollout__slots=240, **changes)
    rows = loop.train(run, tmp_path / "run", devices=ONE)
    assert rows[0]["tool_calls"] < 0.2 and rows[-1]["tool_calls"] > 0.8 and rows[-1]["reward"] > 0.6
    assert max(row["logp_gap"] for row in rows) < 1e-4
