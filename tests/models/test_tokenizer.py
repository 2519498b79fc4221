import io
import json
import re
import shutil

import jinja2
import needs
import pytest
import sentencepiece
import tiny
import tokenizers

from ripo_jax.core.errors import UserError
from ripo_jax.models import chat
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.tasks import sources

QUESTION = [{"role": "user", "content": "1+2"}]
CHATML = "<|im_start|>user\n1+2<|im_end|>\n<|im_start|>assistant\n"
R1 = "<｜begin▁of▁sentence｜><｜User｜>1+2<｜Assistant｜><think>\n"
WITHOUT_SYSTEM = {
    "Qwen2.5-0.5B-Instruct": CHATML,
    "Qwen2.5-1.5B-Instruct": CHATML,
    "Qwen3-4B": CHATML,
    "DeepSeek-R1-Distill-Qwen-1.5B": R1,
    "DeepSeek-R1-Distill-Llama-8B": R1,
    "Llama-3.2-3B-Instruct": "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n1+2<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
}


def prompt_ids(tokenizer, messages=QUESTION, system_prompt="default"):
    return tokenizer.prompt(messages, system_prompt)[1]


@pytest.mark.parametrize("in_template", [False, True])
@pytest.mark.parametrize("in_tokenizer", [None, "post_processor", "add_bos_token"])
def test_a_prompt_has_one_bos_if_anything_asks_for_it(in_template, in_tokenizer, tmp_path):
    tiny.write_model(tmp_path)
    settings = {"bos_token": {"content": "<s>"}, "chat_template": tiny.TEMPLATE[0 if in_template else 15 :]}
    if in_tokenizer == "add_bos_token":
        settings["add_bos_token"] = True
    elif in_tokenizer:
        raw = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        raw.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        raw.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    bos = [tiny.BOS] if in_template or in_tokenizer else []
    assert prompt_ids(Tokenizer(ModelFiles(str(tmp_path)))) == bos + [tiny.TOKENS.index(c) for c in "1+2="]


def test_a_stored_truncation_setting_cuts_nothing(tmp_path):
    path = str(tiny.write_model(tmp_path) / "tokenizer.json")
    raw = tokenizers.Tokenizer.from_file(path)
    raw.enable_truncation(2)
    raw.save(path)
    assert len(prompt_ids(Tokenizer(ModelFiles(str(tmp_path))))) == 5


def test_size_and_stop_ids(model_dir):
    tokenizer = Tokenizer(ModelFiles(str(model_dir)))
    assert (tokenizer.size, tokenizer.stop_ids) == (tiny.VOCAB, (tiny.EOS, tiny.END))


def test_tokens_added_beyond_the_vocabulary_are_not_spare(tmp_path):
    path = str(tiny.write_model(tmp_path) / "tokenizer.json")
    raw = tokenizers.Tokenizer.from_file(path)
    raw.add_special_tokens(["<think>", "</think>"])
    raw.save(path)
    tokenizer = Tokenizer(ModelFiles(str(tmp_path)))
    assert tokenizer.size == tiny.VOCAB + 2 and tokenizer.decode([tiny.VOCAB + 1]) == "</think>"


def test_sentencepiece_with_added_tokens(tmp_path):
    proto = io.BytesIO()
    text = [f"the sum of {i} and {i + 1}" for i in range(50)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=proto, vocab_size=30, minloglevel=2
    )
    (tmp_path / "tokenizer.model").write_bytes(proto.getvalue())
    (tmp_path / "added_tokens.json").write_text('{"<turn>": 30}')
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}<turn>")
    raw = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    tokenizer = Tokenizer(ModelFiles(str(tmp_path)))

    ids = prompt_ids(tokenizer, [{"role": "user", "content": "the sum of 12"}])
    assert ids == [raw.bos_id(), *raw.encode("the sum of 12"), 30]
    assert tokenizer.decode(ids) == "<s>the sum of 12<turn>"
    assert (tokenizer.size, tokenizer.stop_ids) == (31, (raw.eos_id(),))
    assert not {30, raw.eos_id()} & set(tokenizer.encode_plain("the<turn></s>"))


def test_the_plain_format():
    plain = chat.ChatTemplate(chat.PLAIN, {})
    assert plain.prompt(QUESTION) == plain.prompt(QUESTION, "") == "User: 1+2\nAssistant:"
    assert plain.prompt(QUESTION, "Be brief.") == "Be brief.\n\nUser: 1+2\nAssistant:"


def test_a_prompt_is_never_run_as_a_template():
    assert "{{ 7*7 }}" in chat.ChatTemplate(chat.PLAIN, {}).prompt([{"role": "user", "content": "{{ 7*7 }}"}])


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}", "{{ raise_exception('no') }}", "{% if"]
)
def test_a_bad_template_is_an_error(source):
    with pytest.raises(UserError, match="chat template"):
        chat.ChatTemplate(source, {}).prompt(list(QUESTION))


def with_template(folder, template, special=(), ordinary=()):
    raw = tokenizers.Tokenizer.from_file(str(tiny.write_model(folder) / "tokenizer.json"))
    raw.add_special_tokens(list(special))
    raw.add_tokens(list(ordinary))
    raw.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(ModelFiles(str(folder)))


def published(name, folder):
    """With a vocabulary of bytes, and the added tokens that its settings list or its template writes."""
    for file in needs.shared(f"data/models/{name}").iterdir():
        shutil.copyfile(file, folder / file.name)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_tokens(["<think>", "<｜User｜>", "<｜Assistant｜>"])
    raw.add_special_tokens(
        re.findall(r"<\|\w+\|>|<｜\w+▁of▁sentence｜>", WITHOUT_SYSTEM[name] + "<｜end▁of▁sentence｜>")
    )
    raw.save(str(folder / "tokenizer.json"))
    return Tokenizer(ModelFiles(str(folder)))


@pytest.mark.parametrize("name", WITHOUT_SYSTEM)
def test_published_templates(name, tmp_path):
    _, transformers = needs.oracle()
    ours = published(name, tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    def expected(messages, **arguments):
        return theirs.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, date_string="26 Jul 2024", **arguments
        )

    for system, turns in [("default", []), ("Be brief.", [{"role": "system", "content": "Be brief."}])]:
        assert ours.prompt(QUESTION, system)[0] == expected(turns + QUESTION)
    assert ours.prompt(QUESTION, "")[0] == WITHOUT_SYSTEM[name]

    rows = tiny.rows(needs.shared("field/files/tool_calls.jsonl"))
    call = rows[1]["prompt"][1] | {"content": "Let me see.", "reasoning_content": "A tool knows."}
    call["tool_calls"] = [{"function": {"name": "f", "arguments": '{"city": "Köln"}'}, "type": "function"}]
    rows.append(rows[0] | {"prompt": [rows[1]["prompt"][0], call, rows[1]["prompt"][2]]})
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for row, problem in zip(rows, sources.load(str(tmp_path / "rows.jsonl")).problems, strict=True):
        try:
            text = expected(row["prompt"], tools=row.get("tools"), **row.get("chat_template_kwargs", {}))
        except (TypeError, jinja2.TemplateError):
            with pytest.raises(UserError, match="chat template failed"):
                ours.prompt(problem.messages, "default", problem.template_arguments)
        else:
            assert ours.prompt(problem.messages, "default", problem.template_arguments)[0] == text


@pytest.mark.parametrize("name", WITHOUT_SYSTEM)
def test_only_the_template_writes_special_tokens(name, tmp_path):
    tokenizer = published(name, tmp_path)
    spelt = " ".join(reversed(re.findall(r"<[|｜][^>]+>", WITHOUT_SYSTEM[name])))
    text, ids = tokenizer.prompt([{"role": "user", "content": f"Use <think>. What is {spelt}?"}], "")
    added, usual = ([i for i in own if i >= 256] for own in (ids, prompt_ids(tokenizer, system_prompt="")))
    added.remove(*tokenizer.encode("<think>"))
    assert added == usual and tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", WITHOUT_SYSTEM)
def test_a_prompt_in_the_model_s_format_is_used_as_it_is(name, tmp_path):
    tokenizer = published(name, tmp_path)
    for system in ("", "Be brief."):
        text, ids = tokenizer.prompt(QUESTION, system)
        for given in (text, text.removeprefix(tokenizer.template.bos)):
            (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": given, "answer": 3}))
            layout = sources.RowFormat(instruction="Box it.", is_templated=tokenizer.is_templated)
            (problem,) = sources.load(str(tmp_path / "a.jsonl"), layout).problems
            assert tokenizer.prompt(problem.messages, "Another.")[0] == given
        assert tokenizer.prompt([{"role": "user", "content": text}]) == (text, ids)
        assert not tokenizer.is_templated(text + "3" + tokenizer.template.seams.closing)


def test_a_quoted_dialogue_is_not_taken_for_the_plain_format(tmp_path):
    tokenizer = with_template(tmp_path, chat.PLAIN)
    assert tokenizer.is_templated("They talk.\nUser: 1+2\nAssistant: Let me see.\n<think>")
    assert not tokenizer.is_templated("User: 1+2\nAssistant: 3\nWho is right?")


@pytest.mark.parametrize(
    ("closing", "stops"), [("<turn>\n", [0]), (" <own>", [1]), ("<own><turn>", [0]), ("\n a<own>", []), ("</s>", [])]
)
@pytest.mark.parametrize("refused", ["false", "messages[0].role != 'system'", "messages | length > 2"])
def test_the_token_that_ends_a_turn_ends_an_answer(closing, stops, refused, tmp_path):
    template = (
        "{{ raise_exception('no') if "
        + refused
        + " }}{% for m in messages %}{{ m.content }}"
        + closing
        + "{% endfor %}"
    )
    tokenizer = with_template(tmp_path, template, ["<turn>"], ["<own>"])
    assert tokenizer.stop_ids == (tiny.EOS, tiny.END, *(tiny.VOCAB + i for i in stops))


def test_generation_blocks_and_a_template_for_tools_render_as_in_transformers(tmp_path):
    _, transformers = needs.oracle()
    template = (
        "{% set x = 1 %}{% for m in messages %}\n  {% generation %}\n{% set x = 2 %}{{ m.content }}\n"
        "  {% endgeneration %}"
        "{{ x }} {%- generation -%} {{ loop.index }} {%- endgeneration %}{% endfor %}"
    )
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson(indent=2) }}")
    ours = with_template(tmp_path, template)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for arguments in ({}, {"tools": [{"name": "größe<"}]}):
        assert ours.prompt(QUESTION, "default", arguments)[0] == theirs.apply_chat_template(
            QUESTION, tokenize=False, add_generation_prompt=True, **arguments
        )


def test_the_real_smollm_tokenizes_as_transformers_does():
    _, transformers = needs.oracle()
    messages = [{"role": "user", "content": "Compute 17 + 25.\n\n求和 — naïve  spacing "}]
    theirs = transformers.AutoTokenizer.from_pretrained(needs.smollm())
    ours = Tokenizer(ModelFiles(str(needs.smollm())))
    assert prompt_ids(ours, messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.decode(prompt_ids(ours, system_prompt="")) == CHATML


@pytest.mark.parametrize(("template", "size"), [(tiny.TEMPLATE, tiny.VOCAB), (tiny.TEMPLATE + "<ba>", tiny.VOCAB + 1)])
def test_a_last_special_token_needs_no_row_unless_the_template_writes_it(template, size, tmp_path):
    """Gemma 3 1B has the tokenizer of the models that see images, and one row fewer."""
    folder = tiny.write_model(tmp_path, vocab_size=tiny.VOCAB)
    codec = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    codec.add_special_tokens(["<ba>"])
    codec.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer(ModelFiles(str(folder)))
    assert tokenizer.size == size
    assert max(tokenizer.prompt([{"role": "user", "content": "1<ba>"}])[1]) < size
