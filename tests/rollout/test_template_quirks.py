"""Templates and vocabularies with the quirks of Mistral, OLMo 3, SmolLM3 and Gemma 3, each written small."""

import io
import json
import string

import pytest
import sentencepiece
import tokenizers

from ripo_jax import config
from ripo_jax.cli.demonstration_summary import marked
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.environments import calls
from ripo_jax.environments.own_tool import OwnTool
from ripo_jax.environments.tool import Reply
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.rollout import replies
from ripo_jax.rollout.scribe import Scribe
from ripo_jax.storage.hub import ModelFiles

SPECIAL = ["</s>", "<q>", "</q>", "<turn>", "<end>"]
PIECES = [*SPECIAL, "▁", "▁▁", "\n", "\n\n", "▁a", *string.ascii_letters, *string.digits, *string.punctuation]
TOOLS = {"tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}]}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}

# The system's text and the tools go to the last user's turn, and a call needs an id.
MOVING = (
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('No id!') if m.tool_calls or m.role == 'tool' }}"
    "{% if m.role == 'user' %}{{ tools | tojson if tools and loop.last }}<q>"
    "{{ messages[0].content + ': ' if loop.last and messages[0].role == 'system' }}{{ m.content }}</q>"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
# It asks for tagged calls, and passes over `tool_calls`.
ASKING = (
    "{% if tools %}{{ tools | tojson }} Write <tool_call>{name, arguments}</tool_call>.{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{{ '<turn>assistant:' if add_generation_prompt }}"
)


def ending_in(last):
    """With a default system turn, and `last` in place of <end> after the assistant's turn if nothing follows."""
    return (
        "{{ '<turn>system:Help.<end>;' if messages[0].role != 'system' }}"
        "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
        "{{ '" + last + "' if loop.last and m.role == 'assistant' else '<end>;' }}{% endfor %}"
        "{{ '<turn>assistant:' if add_generation_prompt }}"
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def tokenizer_of(folder, template, space="never", ordinary=()):
    """`space` says which runs of text get a space before them: never, first or always."""
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(PIECES)}, [("▁", "a"), ("▁", "▁")])
    raw = tokenizers.Tokenizer(model)
    raw.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=space, split=False)
    raw.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    raw.add_special_tokens(SPECIAL)
    raw.add_tokens(list(ordinary))
    raw.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))
    return Tokenizer(ModelFiles(str(folder)))


def demonstrated(tokenizer, turns, prompt=None, system_prompt="default", arguments=None, tool=None):
    scribe = Scribe(config.Config(task=config.Task(system_prompt=system_prompt)), tokenizer, tool)
    return marked(
        scribe.episode(Problem(prompt or [user("Q")], "", template_arguments=arguments or {}), turns), tokenizer
    )


@pytest.mark.parametrize("arguments", [{}, TOOLS])
@pytest.mark.parametrize(("rows", "system_prompt"), [([{"role": "system", "content": "S"}], "default"), ([], "S")])
def test_what_a_template_moves_to_the_last_turn_stands_once_and_has_no_loss(rows, system_prompt, arguments, tmp_path):
    tokenizer = tokenizer_of(tmp_path, MOVING, "first")
    prompt = [*rows, user("Q")]
    assert tokenizer.prompt(prompt, system_prompt, arguments)[0].endswith("<q>S: Q</q>")
    assert tokenizer.decode(tokenizer.after_turn(prompt, [user("R")], system_prompt, arguments)) == "<q>R</q>"
    turns = [assistant("A"), user("R"), assistant("B")]
    assert demonstrated(tokenizer, turns, prompt, system_prompt, arguments) == "« A</s>»<q>R</q>« B</s>»"


@pytest.mark.parametrize("last", ["</s>", "<end>;</s>", "<end>;"])
def test_the_system_turn_goes_whatever_ends_the_last_turn(last, tmp_path):
    tokenizer = tokenizer_of(tmp_path, ending_in(last))
    text = tokenizer.prompt([user("Q")], "")[0]
    assert text == "<turn>user:Q<end>;<turn>assistant:" and tokenizer.is_templated(text)


def test_each_turn_ends_as_the_template_ends_it(tmp_path):
    text = demonstrated(tokenizer_of(tmp_path, ending_in("</s>")), [assistant("A"), user("R"), assistant("B")])
    assert text == "«A<end>»;<turn>user:R<end>;<turn>assistant:«B</s>»"


def test_a_template_that_only_asks_for_tagged_calls_can_call_functions(tmp_path):
    tokenizer = tokenizer_of(tmp_path, ASKING)
    assert calls.parser_for(tokenizer) is calls.qwen
    turns = [assistant("So.", tool_calls=[CALL, CALL]), {"role": "tool", "content": "2"}, assistant("A")]
    block = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    expected = f"«So.\n{block}\n{block}<end>»<turn>tool:2<end><turn>assistant:«A<end>»"
    assert demonstrated(tokenizer, turns, arguments=TOOLS) == expected


@pytest.mark.parametrize(
    "template",
    [MOVING, ASKING.replace("tool_call>", "call>"), ASKING.replace("in messages", "in messages if m.role != 'tool'")],
)
def test_other_templates_with_tools_are_refused_for_functions(template, tmp_path):
    with pytest.raises(UserError, match=r"formats of Qwen and Llama 3.*Use tool\.name"):
        calls.parser_for(tokenizer_of(tmp_path, template))


def test_a_demonstrated_call_that_the_template_refuses_gets_advice(tmp_path):
    with pytest.raises(UserError, match="Write the calls into the turn's content"):
        demonstrated(tokenizer_of(tmp_path, MOVING), [assistant("", tool_calls=[CALL])])


@pytest.mark.parametrize("space", ["first", "always"])
def test_a_reply_gets_no_spaces_from_the_tokenizer(space, tmp_path):
    tokenizer = tokenizer_of(tmp_path, MOVING, space)
    ids = replies.encoded(Reply("a</s>a a", "<r>", "</r>"), tokenizer, 50)
    assert [PIECES[i] for i in ids] == [*"<r>a</s>a", "▁a", *"</r>"]


def test_a_spelt_special_token_gets_no_space_from_the_tokenizer(tmp_path):
    tokenizer = tokenizer_of(tmp_path, MOVING, "first")
    assert [PIECES[i] for i in tokenizer.prompt([user("a</s>b")])[1]] == ["<q>", *"a</s>b", "</q>"]
    assert [PIECES[i] for i in tokenizer.after_turn([user("Q")], [user("a</s>b")])] == ["<q>", *"a</s>b", "</q>"]
    assert demonstrated(tokenizer, [assistant("a</s>b")]) == "« a</s>b</s>»"


def test_a_demonstration_goes_on_after_a_reply_with_no_space(tmp_path):
    (tmp_path / "own.py").write_text("def f(text, problem):\n    return 3\n")
    turn = assistant("<f>1</f><result>2</result><f>3</f><result>4</result>a")
    with OwnTool(f"{tmp_path / 'own.py'}:f", 1, 10, 4) as tool:
        text = demonstrated(tokenizer_of(tmp_path, MOVING, "first"), [turn], tool=tool)
    assert text == "« <f>1</f>»<result>2</result>«<f>3</f>»<result>4</result>«a</s>»"


@pytest.mark.parametrize(("kind", "expected"), [("bpe", "sum<r>sum"), ("word", "sum sum")])
def test_a_sentencepiece_model_continues_a_text_if_it_has_a_line_break(kind, expected, tmp_path):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the sum of 0"] * 9),
        model_writer=proto,
        model_type=kind,
        vocab_size=280 if kind == "bpe" else 7,
        hard_vocab_limit=False,
        byte_fallback=kind == "bpe",
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(proto.getvalue())
    tokenizer = Tokenizer(ModelFiles(str(tmp_path)))
    reply = replies.encoded(Reply("sum", "<r>" * (kind == "bpe"), ""), tokenizer, 50)
    assert tokenizer.decode(tokenizer.encode("sum") + reply) == expected


def test_added_tokens_of_white_space_stay_whole_in_a_reply(tmp_path):
    tokenizer = tokenizer_of(tmp_path, MOVING, ordinary=["\n\n", "▁▁", "<b>"])
    assert [PIECES[i] for i in tokenizer.encode_plain("x\n\n  y<b>")] == ["x", "\n\n", "▁▁", "y", *"<b>"]


@pytest.mark.parametrize(("own", "expected"), [(None, "<q>Q</q>"), ("{{ messages[0].content }}=", "Q=")])
def test_a_processor_s_template_is_read_if_there_is_no_other(own, expected, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": MOVING}))
    tokenizer_of(tmp_path, own)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {}}))
    assert Tokenizer(ModelFiles(str(tmp_path))).prompt([user("Q")])[0] == expected


def test_a_token_with_no_row_is_refused_where_it_would_not_stay_text(tmp_path):
    tokenizer_of(tmp_path, MOVING)
    raw = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    raw.add_special_tokens(["<image>"])
    raw.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": len(PIECES)}))
    tokenizer = Tokenizer(ModelFiles(str(tmp_path)))
    with pytest.raises(UserError, match="no embedding for its tokenizer's <image>"):
        tokenizer.prompt([user("<q><image></q> ")])
    with pytest.raises(UserError, match="no embedding for its tokenizer's <image>"):
        replies.encoded(Reply("a", "<image>", ""), tokenizer, 50)
    assert max(tokenizer.prompt([user("<image>")])[1] + tokenizer.encode_plain("<image>")) < len(PIECES)
