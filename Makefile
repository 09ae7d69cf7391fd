PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest test-crashes test-sweeps test-gpu test-lowest lint docs benchmark

demo: .venv/.installed
	$(BIN)/ood-pipeline demo --open

test: .venv/.installed-test
	$(MAKE) --jobs 3 lint docs pytest

pytest: .venv/.installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# --clean, because Zensical's cache does not see changes to the code that pages are generated from.
docs: .venv/.installed-test
	$(BIN)/zensical build --strict --clean

# The longer checks, which CI leaves out.
test-crashes: .venv/.installed-test
	OOD_TEST_KILL_POINTS=1000 $(BIN)/pytest -n auto --maxprocesses 4 tests/pipeline/test_faults.py

test-sweeps: .venv/.installed-test
	OOD_FAMILIES=all OOD_TEST_DAMAGE=all OOD_TEST_COMPILE=1 OOD_TEST_PEERS=1 \
		$(BIN)/pytest -n auto --maxprocesses 4 -m "" \
		-k "slow or test_families or test_damage or test_fast_paths or test_optional_scores"

# It installs nothing, so that it runs without a network: `make test-gpu BIN=FOLDER` takes the
# Python of another environment.
test-gpu:
	OOD_TEST_DEVICE=cuda $(BIN)/python -m pytest tests/gpu/against_cpu.py
	$(BIN)/python -m tests.benchmarks gpu forward sampler

test-lowest:
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) -m tests.floors > .venv-lowest/floors.txt
	.venv-lowest/bin/pip install --constraint .venv-lowest/floors.txt --editable ".[test]"
	.venv-lowest/bin/pytest -n auto --maxprocesses 4 --dist worksteal

benchmark: .venv/.installed-test
	$(BIN)/python -m tests.benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# --no-compile, because the tests import only a small part of the dependencies' modules.
.venv/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[test]"
	touch .venv/.installed $@
