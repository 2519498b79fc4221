import json
import shutil

import jax
import ml_dtypes
import needs
import numpy as np
import pytest
import safetensors.numpy
import tiny
import twins

from ripo_jax import cli, config_files
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import evaluate, export, loop
from ripo_jax.training.trainer import Trainer

ONE = jax.devices()[:1]
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {
    "model_type": "llama",
    "tie_word_embeddings": False,
    "rope_scaling": ROPE | {"original_max_position_embeddings": 16},
}


def assert_transformers_gives_the_trained_logits(config, run, out, tolerance, devices=ONE):
    torch, transformers = needs.oracle()
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert theirs.dtype == torch.float32 and not report["missing_keys"] and not report["unexpected_keys"]
    with Trainer(config, workdir=run, devices=devices) as trainer:
        placed = trainer.model
        (group,) = trainer.prompts.take(0, 1)
        trained = np.asarray(twins.logits(trainer.state.policy.model, group.prompt[None]))
    with torch.no_grad():
        np.testing.assert_allclose(theirs(torch.tensor(group.prompt[None])).logits, trained, atol=tolerance, rtol=0)
    assert np.abs(trained - twins.logits(tiny.load(config.model.path), group.prompt[None])).max() > 100 * tolerance
    assert (theirs.lm_head.weight is theirs.model.embed_tokens.weight) == placed.arch.tied
    assert theirs.generation_config.eos_token_id == list(placed.tokenizer.stop_ids)
    return placed, group


@pytest.mark.parametrize(("rank", "family"), [(0, {}), (4, LLAMA)])
def test_transformers_reads_the_export(rank, family, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    config = tiny.run_config(tiny.write_model(tmp_path / "model", **family), tmp_path, model__lora_rank=rank)
    loop.train(config, tmp_path / "run", devices=ONE)
    export.export(tmp_path / "run", out := tmp_path / "out")
    placed, _ = assert_transformers_gives_the_trained_logits(config, tmp_path / "run", out, 1e-4)
    _, transformers = needs.oracle()
    ours, original = (transformers.AutoConfig.from_pretrained(f).to_dict() for f in (out, tmp_path / "model"))
    kept = [key for key in original if key.startswith(("rope", "tie", "eos"))]
    assert len(kept) >= 3 and [ours[key] for key in kept] == [original[key] for key in kept]
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [tiny.EOS, tiny.END]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "ab+1"}], add_generation_prompt=True)["input_ids"]
    assert ids == [tiny.TOKENS.index(t) for t in ("<s>", "ab", "+", "1", "=")] and tokenizer.eos_token_id == tiny.EOS
    shards = list(out.glob("*.safetensors"))
    assert len(shards) > 3 and all(shard.stat().st_size < 22_000 for shard in shards)
    assert Tokenizer(ModelFiles(str(out))).template.source == placed.tokenizer.template.source


@pytest.mark.parametrize("rank", [0, 8])
@pytest.mark.slow
def test_the_quickstart_s_model_exports(rank, tmp_path):
    """One short step, in which an entropy bonus moves the weights whatever the rewards are."""
    _, transformers = needs.oracle()
    keys = {"model.path": needs.smollm(), "model.lora_rank": rank, "steps": 1, "objective.entropy_coef": 1}
    keys |= {"rollout.prompts": 1, "rollout.group_size": 2, "rollout.max_new_tokens": 2, "train.minibatch_prompts": 1}
    keys |= {"train.microbatch_tokens": 32, "train.learning_rate": 1e-4, "task.train": tmp_path / "sum.jsonl"}
    (tmp_path / "sum.jsonl").write_text('{"prompt": "Compute 17 + 25.", "answer": 42}')
    config = config_files.load("quickstart", {key: str(value) for key, value in keys.items()})
    loop.train(config, tmp_path / "run", devices=ONE)
    export.export(tmp_path / "run", tmp_path / "out")
    assert_transformers_gives_the_trained_logits(config, tmp_path / "run", tmp_path / "out", 1e-3)
    chats = [
        transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "Hi"}])
        for folder in (tmp_path / "out", needs.smollm())
    ]
    assert chats[0] == chats[1]
    shutil.rmtree(tmp_path)


def test_the_command_picks_a_step_keeps_other_files_safe_and_finds_a_moved_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny.write_model(tmp_path / "model")
    (model / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')  # so the run uses the plain format
    loop.train(tiny.run_config("model", tmp_path, checkpoint__every=1), "run", devices=ONE)
    monkeypatch.chdir(tmp_path / "run")
    for flags, message in (
        (["--workdir=.", "--out=../model"], "is not empty"),
        (["--workdir=.", "--out=../out", "--step=7"], "no complete checkpoint of step 7. It has: 1, 2"),
        (["--workdir=../model", "--out=../out"], "not the record of a run"),
    ):
        with pytest.raises(SystemExit, match=message):
            cli.main(["export", *flags])
    cli.main(["export", "--workdir=.", "--out=../out", "--step=1"])
    model.rename(tmp_path / "moved")
    (tmp_path / "out/export.unfinished").touch()  # as a kill leaves it
    cli.main(["export", "--workdir=.", "--out=../out", "--step=1", "--model=../moved", "--dtype=bfloat16"])

    tensors = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    expected = tiny.stored(tmp_path / "run", 1)["down"][1].astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(tensors["model.layers.1.mlp.down_proj.weight"], expected, strict=True)
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "bfloat16"
    assert "Assistant:" in (tmp_path / "out/chat_template.jinja").read_text()
    assert not (tmp_path / "out/export.unfinished").exists()


@pytest.mark.parametrize("rank", [0, 4])
def test_the_default_export_keeps_small_changes_and_scores_as_the_run_did(rank, settings, model_dir, tmp_path):
    """At this rate a step moves a weight by far less than bfloat16 can tell."""
    evaluated = {"task__eval": str(tmp_path / "problems.jsonl"), "eval__samples": 2}
    run, out = tmp_path / "run", tmp_path / "out"
    loop.train(settings(model__lora_rank=rank, train__learning_rate=1e-5, **evaluated), run, devices=ONE)
    cli.main(["export", f"--workdir={run}", f"--out={out}"])

    trained, original = tiny.stored(run, 2), np.asarray(tiny.load(model_dir).weights["up"])
    change = 32 / rank * trained["up_lora_b"] @ trained["up_lora_a"] if rank else trained["up"] - original
    np.testing.assert_allclose(tiny.load(out).weights["up"] - original, change, atol=0.01 * np.abs(change).max())
    (row,) = evaluate.evaluate(settings(model__path=str(out), **evaluated), tmp_path / "scored", devices=ONE)
    last = tiny.rows(run / "eval.jsonl")[-1]
    assert tiny.rows(tmp_path / "scored" / row["file"]) == tiny.rows(run / last["file"])


def test_the_export_generates_as_the_run_did(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    original = {"eos_token_id": tiny.EOS, "pad_token_id": 1, "max_new_tokens": 5, "max_length": 9, "top_k": 20}
    (model / "generation_config.json").write_text(json.dumps(original | {"repetition_penalty": 1.1}))
    ids = {"eos_token_id": [tiny.EOS], "pad_token_id": 1}
    greedy = {"task__eval": str(tmp_path / "problems.jsonl"), "eval__every": 0, "eval__temperature": 0}
    for name, changes, expected in (
        ("trained", {}, {"max_new_tokens": 12, "do_sample": True, "temperature": 1, "top_p": 1, "top_k": 0}),
        ("evaluated", greedy | {"eval__max_new_tokens": 30}, {"max_new_tokens": 30, "do_sample": False}),
    ):
        loop.train(tiny.run_config(model, tmp_path, steps=1, **changes), tmp_path / name, devices=ONE)
        export.export(tmp_path / name, out := tmp_path / f"{name}-out")
        assert json.loads((out / "generation_config.json").read_text()) == ids | expected
