import io
import json
import shutil

import needs
import pytest
import sentencepiece
import tiny
import tokenizers

from ripo_jax import chat
from ripo_jax.errors import UserError
from ripo_jax.hub import ModelFiles
from ripo_jax.tokenizer import Tokenizer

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
    return tokenizer.encode_prompt(tokenizer.template.prompt(messages, system_prompt))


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
    raw, tokenizer = (
        sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()),
        Tokenizer(ModelFiles(str(tmp_path))),
    )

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


@pytest.mark.parametrize("name", WITHOUT_SYSTEM)
def test_published_templates(name, model_dir, tmp_path):
    _, transformers = needs.oracle()
    for file in [*needs.shared(f"data/models/{name}").iterdir(), model_dir / "tokenizer.json"]:
        shutil.copyfile(file, tmp_path / file.name)
    ours = Tokenizer(ModelFiles(str(tmp_path))).template
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for system, turns in [("default", []), ("Be brief.", [{"role": "system", "content": "Be brief."}])]:
        assert ours.prompt(QUESTION, system) == theirs.apply_chat_template(
            turns + QUESTION, tokenize=False, add_generation_prompt=True, date_string="26 Jul 2024"
        )
    assert ours.prompt(QUESTION, "") == WITHOUT_SYSTEM[name]


def test_the_real_smollm_tokenizes_as_transformers_does():
    _, transformers = needs.oracle()
    messages = [{"role": "user", "content": "Compute 17 + 25.\n\n求和 — naïve  spacing "}]
    theirs = transformers.AutoTokenizer.from_pretrained(needs.smollm())
    ours = Tokenizer(ModelFiles(str(needs.smollm())))
    assert prompt_ids(ours, messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.decode(prompt_ids(ours, system_prompt="")) == CHATML
