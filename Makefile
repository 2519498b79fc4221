PYTHON ?= python3

.PHONY: install quickstart test lint

install: .venv/installed

quickstart: install
	.venv/bin/python main.py --config=configs/quickstart.py

test: install
	.venv/bin/python -m pytest -n 2 --dist loadfile

lint: install
	.venv/bin/python -m pip install --quiet -e ".[lint]"
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -e ".[test]"
	touch $@
