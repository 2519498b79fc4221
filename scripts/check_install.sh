#!/usr/bin/env bash
# Installs the last commit's wheel in a clean environment outside the checkout, as a user would. With it, a tiny model
# is trained, resumed and exported. PYTHON names the interpreter.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/env"
cd "$work"

git clone --quiet "$checkout" source
env/bin/pip wheel --quiet --no-deps ./source
mv source/tests/tiny.py .
rm -rf source
env/bin/pip install --quiet ripo_jax-*.whl
env/bin/python --version
env/bin/pip freeze | grep -E '^(jax|jaxlib|flax|orbax-checkpoint)=='

export XDG_CACHE_HOME=$work/cache HF_HUB_OFFLINE=1
env/bin/python - <<'PYTHON'
import pathlib, tiny

tiny.write_model(pathlib.Path("model"))
pathlib.Path("rewards.py").write_text(tiny.REWARDS)
PYTHON

# The tiny model gets no sum right, so it is given a reward from which it can learn.
train() {
    env/bin/ripo --config=quickstart --workdir=run --config.model.path=model --config.task.reward=rewards.py:parity \
        --config.train.learning_rate=1e-3 "$@"
}
env/bin/ripo --help
train --config.steps=1
train --config.steps=2 --config.rollout.speculate=3 2>&1 | tee resumed.log
grep -q "Resuming after step 1" resumed.log
env/bin/ripo export --workdir=run --out=exported
ls run/report.html env/lib/*/site-packages/ripo_jax/py.typed

env/bin/python - <<'PYTHON'
import pathlib, numpy, tiny

run = pathlib.Path("run").resolve()  # orbax reads absolute paths only
assert [row["step"] for row in tiny.rows(run / "metrics.jsonl")] == [1, 2]
assert tiny.rows(run / "metrics.jsonl")[1]["logp_gap"] < 1e-4
start, exported = (tiny.load(folder).weights for folder in ("model", "exported"))
for name, trained in tiny.stored(run, 2).items():
    numpy.testing.assert_array_equal(exported[name], trained, err_msg=name)
assert abs(exported["q"] - start["q"]).max() > 1e-4, "the weights did not move"
PYTHON
echo "The wheel trains, resumes and exports."
