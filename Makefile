PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: install demo lint test test-slow test-servers bench generated

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "reeltune needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/reeltune demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: install
	$(BIN)/pytest -m 'not slow' -n 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -m 'slow and not servers' -n 2 --dist loadfile
	@# torchao slows every import of diffusers, so it is kept out of the environment.
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/8bit torchao==0.18.0
	PYTHONPATH=.venv/8bit $(BIN)/pytest tests/training -k 8bit

test-servers: install
	infra/check.sh

bench: install
	@$(BIN)/python -m benchmarks $(ONLY)

generated: install
	$(BIN)/python -m scripts.write_generated
