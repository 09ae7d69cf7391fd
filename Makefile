PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest test-crashes test-sweeps test-lowest lint docs benchmark
.PHONY: wheels install-wheels test-gpu check-gpu benchmark-gpu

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

# For a GPU machine with no network: see docs/scaling.md. With wheels, these targets take $(PYTHON)
# and its packages. Without, they take .venv, or the environment whose programs are in BIN.
DEVICE = cuda
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH ?= x86_64
WHEELS := $(wildcard .wheels/*.whl)
GPU_PYTHON := $(if $(WHEELS),PYTHONPATH="$(CURDIR)/.wheels-installed" $(PYTHON),$(BIN)/python) -u

wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(WHEELS_PYTHON) \
		$(foreach glibc,2014 _2_17 _2_24 _2_26 _2_27 _2_28,--platform manylinux$(glibc)_$(WHEELS_ARCH)) \
		--requirement tests/gpu/wheels.txt --dest .wheels
	@du -h .wheels

install-wheels:
ifneq ($(WHEELS),)
	rm -rf .wheels-installed
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir \
		--disable-pip-version-check --target .wheels-installed $(WHEELS)
else ifeq ($(shell command -v $(BIN)/python),)
	$(error There is no $(BIN)/python and no .wheels. Run `make wheels` on a machine with a network)
endif

# --keep-going, since a failed check should not cost the benchmarks their time on the GPU.
test-gpu:
	$(MAKE) --jobs 1 --keep-going check-gpu benchmark-gpu

check-gpu: install-wheels
	OOD_TEST_DEVICE=$(DEVICE) $(GPU_PYTHON) -m pytest tests/gpu/against_cpu.py

benchmark-gpu: install-wheels
ifeq ($(DEVICE),cuda)
	$(GPU_PYTHON) -c "import torch; torch.cuda.init()"
	$(GPU_PYTHON) -m tests.benchmarks $(or $(ONLY),forward gpu sampler)
else
	CUDA_VISIBLE_DEVICES= $(GPU_PYTHON) -m tests.benchmarks $(or $(ONLY),gpu)
endif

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
