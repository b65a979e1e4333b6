# Each target installs what it needs into .venv, which it makes if there is none.
# ARGS goes to the tool:  make test ARGS="-k grad",  make bench ARGS="matmul --frameworks jax"

PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin
INSTALL_IN := $(BIN)/pip install --quiet --upgrade --no-deps --target
OLDEST_LLVMLITE := $(shell sed -n 's/.*"llvmlite>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: demo test test-jax test-newest-python fuzz standin lint format docs bench

demo: .venv/has-core
	$(BIN)/python examples/demo.py

# ARGS='-m ""' adds the slow tests, as CI does.
test: standin
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -m "not slow" $(ARGS)

# The bridge from JAX is tested in processes of its own.
test-jax: .venv/has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -W error::DeprecationWarning tests/jax $(ARGS)

# Guards rest on how CPython runs code, so their tests also run on the newest Python.
test-newest-python: | $(BIN)/pip
	$(NEWEST_PYTHON) -m venv .venv/newest-python
	.venv/newest-python/bin/pip install --quiet --editable . hypothesis pytest
	.venv/newest-python/bin/python -m pytest -m "not gpu" $(ARGS) tests/core \
		$(addprefix tests/numpy/test_,aliasing.py errors.py) \
		$(addprefix tests/jit/test_,api.py captured.py guards.py reachability.py)

# Random programs, for long:  make fuzz ARGS="--count 20000 --seed 1 --processes 2"
# Each version of LLVM has faults of its own, so they run on the newest llvmlite and on the oldest.
fuzz: standin
	$(INSTALL_IN) .venv/newest llvmlite
	$(INSTALL_IN) .venv/oldest "llvmlite==$(OLDEST_LLVMLITE)"
	PYTHONPATH=.venv/newest $(BIN)/python -m tests.fuzz $(ARGS)
	PYTHONPATH=.venv/oldest $(BIN)/python -m tests.fuzz $(ARGS)

# The stand-in CUDA driver and PyCUDA, where there is a CUDA toolkit to build them with.
standin: .venv/has-test
	$(BIN)/python -m tests.standin

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/has-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

# The page that lists the public names.
docs: .venv/has-core
	$(BIN)/python docs/vocabulary.py

bench: .venv/has-bench
	$(INSTALL_IN) .venv/newest llvmlite
	TRACER_BENCH_LLVMLITE=.venv/newest $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
