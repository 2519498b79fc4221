"""The proposer's hash table against a dictionary."""

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.sampler import lookup
from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.inputs import Inputs
from ripo_jax.sampler.sizes import Sizes

BLANK = jnp.zeros(2**20, jnp.uint32)
propose = jax.jit(lookup.propose, static_argnums=3)
remember = jax.jit(lookup.remember)


def matches(group, text):
    """Best first."""
    wanted = [(group, 8), (group, 4), (group, 3), (group, 2), ("any", 3), (group, 1), ("any", 2)]
    return [(whose, *text[-length:]) for whose, length in wanted]


def test_a_proposal_is_what_last_followed_the_best_match():
    rng = np.random.default_rng(0)
    groups = np.array([7, 7, 8, 9])
    texts = [[0] * lookup.REACH for _ in groups]
    table, followers, used = BLANK, {}, set()
    for _ in range(60):
        new = 151_000 + rng.geometric(0.4, (4, 4))
        lengths = rng.integers(5, size=4)
        recent = np.array([text[-lookup.REACH :] for text in texts])
        table = remember(table, lookup.Stretches(groups, np.hstack([recent, new]), lengths))
        together = {}  # of tokens that come in one call, the highest stays
        for group, text, tokens, length in zip(groups, texts, new.tolist(), lengths, strict=True):
            for token in tokens[:length]:
                together |= {match: max(token, together.get(match, 0)) for match in matches(group, text)}
                text.append(token)
        followers |= together

        proposed = propose(table, groups, np.array([text[-lookup.REACH :] for text in texts]), 3).tolist()
        for group, text, tokens in zip(groups, texts, proposed, strict=True):
            for i, token in enumerate(tokens):
                known = [match for match in matches(group, text + tokens[:i]) if match in followers]
                if known:
                    assert token == followers[known[0]]
                    used.add((known[0][0] == "any", len(known[0]) - 1))
    assert len(used) == 7


def test_the_host_sends_each_token_once_and_an_answer_can_copy_from_its_prompt_or_a_sibling():
    prompt = SharedPrompt(list(range(100, 400)))
    first, second = Draft(prompt, 0, 999, tokens=list(range(500, 700))), Draft(prompt, 1, 999)
    stretches = list(lookup.unseen([[first, second]]))
    assert [token for one in stretches for token in one.text[lookup.REACH :]] == prompt.tokens + first.tokens
    batch = Inputs(1, Sizes(1, 1, 1, 1, 1, 1)).stretches(8, {0: stretches})
    table = remember(BLANK, jax.tree.map(lambda x: x[0], batch))
    recent = np.array([second.last(lookup.REACH), [0] * 7 + [226], [0] * 7 + [626]])
    proposed = propose(table, np.full(3, prompt.label), recent, 3)
    assert proposed.tolist() == [[500, 501, 502], [227, 228, 229], [627, 628, 629]]

    second.tokens += [5, 6]
    assert list(lookup.unseen([[first, second]])) == [(prompt.label, [*range(392, 400), 5, 6])]
    second.cut(1)
    second.tokens.append(7)
    assert list(lookup.unseen([[first, second]])) == [(prompt.label, [*range(393, 400), 5, 7])]
