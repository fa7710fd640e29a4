# Every target does its own set-up, in .venv/ or a .venv-*/ of its own. CONTRIBUTING.md describes them.
BIN := .venv/bin
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
API_TESTS := tests/api tests/cases tests/compat tests/core tests/masks
TUNER_TESTS := tests/tuner/search tests/tuner/cli tests/tuner/workload
JAX_TARGETS := test-floors test-newest-jax
MAXTEXT_TARGETS := test-maxtext-0.2.5 test-maxtext-0.2.7

# Setup compiles no bytecode. Where Python may write none, each of the tests' worker processes would spend
# seconds compiling JAX's source. It goes into .tools/, so the checkout stays clean either way.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX := $(CURDIR)/.tools/pycache

.PHONY: demo test test-slow test-gpu test-jax-versions $(JAX_TARGETS) test-maxtext $(MAXTEXT_TARGETS) lint format dev clean

demo:
	@bash scripts/setup.sh demo
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest $(PARALLEL)

test-slow: dev
	$(BIN)/pytest $(PARALLEL) -m slow

# Compiling takes most of the time, so processes share the card. Sixteen would overfill an H100's memory.
# Without a card, every test would skip.
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
test-gpu:
	@bash scripts/setup.sh gpu
	.venv-gpu/bin/python -c "import jax; print(jax.devices('gpu'))"
	.venv-gpu/bin/pytest $(PARALLEL) -m gpu

test-jax-versions: $(JAX_TARGETS)

$(JAX_TARGETS): test-%:
	@bash scripts/setup.sh $*
	.venv-$*/bin/pytest $(PARALLEL) $(API_TESTS) $(TUNER_TESTS)

test-maxtext: $(MAXTEXT_TARGETS)

$(MAXTEXT_TARGETS): test-%:
	@bash scripts/setup.sh $*
	.venv-$*/bin/pytest $(PARALLEL) --disable-warnings tests/integration

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

dev:
	@bash scripts/setup.sh dev

clean:
	rm -rf .venv .venv-* .tools .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist
