PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/.runtime
	$(BIN)/feedline demo

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all]"
	touch $@

.venv/.test: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[all,test]"
	touch $@
