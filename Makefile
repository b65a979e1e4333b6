# Each target installs what it needs into .venv, which it makes if there is none.
# ARGS goes to the tool:  make test ARGS="-k grad",  make bench ARGS="matmul --frameworks jax"

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test fuzz standin lint format docs bench

demo: .venv/has-core
	$(BIN)/python examples/demo.py

test: standin
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

# Random programs, for long:  make fuzz ARGS="--count 20000 --seed 1 --processes 2"
# Each version of LLVM has faults of its own, so they run on the newest llvmlite and on the oldest.
fuzz: OLDEST = $(shell sed -n 's/.*"llvmlite>=\([0-9.]*\)".*/\1/p' pyproject.toml)
fuzz: INSTALL = $(BIN)/pip install --quiet --upgrade --no-deps --target
fuzz: standin
	$(INSTALL) .venv/newest llvmlite
	$(INSTALL) .venv/oldest "llvmlite==$(OLDEST)"
	PYTHONPATH=.venv/newest $(BIN)/python -m tests.fuzz $(ARGS)
	PYTHONPATH=.venv/oldest $(BIN)/python -m tests.fuzz $(ARGS)

# The stand-in CUDA driver and PyCUDA, where there is a CUDA toolkit to build them with.
standin: .venv/has-test
	$(BIN)/python -m tests.standin

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/has-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

# The page that lists the public names.
docs: .venv/has-core
	$(BIN)/python docs/vocabulary.py

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
