#!/usr/bin/env bash
# Installs the last commit's wheel in a clean environment outside the checkout, and trains a tiny model with it.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
git clone --quiet "$checkout" source
env/bin/pip wheel --quiet --no-deps ./source
mv source/tests/tiny.py .
rm -rf source
env/bin/pip install --quiet ripo_jax-*.whl

export XDG_CACHE_HOME=$work/cache HF_HUB_OFFLINE=1
env/bin/python -c "import pathlib, tiny; tiny.write_model(pathlib.Path('model'))"
env/bin/ripo --help
env/bin/ripo --config=quickstart --config.model.path=model --config.steps=2 --workdir=run
test "$(wc -l <run/metrics.jsonl)" -eq 2
ls run/report.html env/lib/*/site-packages/ripo_jax/py.typed
