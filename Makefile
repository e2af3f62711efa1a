PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo seaweedfs test

demo: .venv/.runtime
	$(BIN)/feedline demo

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest

# A real S3 server, without which the tests that need one skip.
seaweedfs: .seaweedfs/bin/weed

.seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.seaweedfs --channel conda-forge seaweedfs

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all]"
	touch $@

.venv/.test: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[all,test]"
	touch $@
