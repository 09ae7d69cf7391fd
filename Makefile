PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.installed
	$(BIN)/ood-pipeline demo --open

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-test
	$(BIN)/python -m tests.benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[test]"
	touch .venv/.installed $@
