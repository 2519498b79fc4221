"""The command `sample`."""

import json
from unittest import mock

import jax
import pytest

import ripo_jax
from ripo_jax import cli
from ripo_jax.models.tokenizer import Tokenizer


def test_it_prints_the_answers_of_a_run_s_checkpoint(settings, model_dir, tmp_path, capsys):
    run = tmp_path / "run"
    ripo_jax.train(settings(train__learning_rate=0.1), run, jax.devices()[:1])

    def sampled(*flags):
        cli.main(["sample", f"--workdir={run}", "--samples=2", "--max-new-tokens=9", "--seed=3", *flags, "1+2", "7"])
        return capsys.readouterr().out

    def expected(source):
        groups = ripo_jax.load_policy(source).sample(["1+2", "7"], 2, max_new_tokens=9, seed=3)
        return [
            {"prompt": prompt, "response": one.text, "finished": one.finished}
            for prompt, group in zip(["1+2", "7"], groups, strict=True)
            for one in group
        ]

    newest, first = (
        [json.loads(line) for line in sampled("--json", *step).splitlines()] for step in ([], ["--step=0"])
    )
    assert newest == expected(run) and first == expected(model_dir) and first != newest
    with mock.patch.object(Tokenizer, "response", return_value="two\nlines \x1b[2J\x9b"):
        assert sampled().count("> 7\ntwo\nlines \\x1b[2J\\x9b\n") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --workdir=RUN"),
        (["--workdir=nowhere"], "not the folder of a run"),
        (["--config=quickstart", "--step=3"], "need --workdir=RUN"),
        (["--workdir=nowhere", "--config.eval.temperature=0"], "but not --config.eval.temperature"),
        (["--config=quickstart", "--samples=0"], "samples must be"),
    ],
)
def test_a_mistake_is_explained_before_a_model_is_fetched(flags, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["sample", *flags, "1+2"])
