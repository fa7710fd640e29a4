# Every target does its own set-up, in .venv/ or a .venv-*/ of its own. CONTRIBUTING.md describes them.
BIN := .venv/bin
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
API_TESTS := tests/api tests/cases tests/compat tests/core tests/masks

.PHONY: demo test test-slow test-jax-versions test-oldest-jax test-newest-jax lint format dev clean

demo:
	@bash scripts/setup.sh demo
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest $(PARALLEL)

test-slow: dev
	$(BIN)/pytest $(PARALLEL) -m slow

test-jax-versions: test-oldest-jax test-newest-jax

test-oldest-jax test-newest-jax: test-%:
	@bash scripts/setup.sh $*
	.venv-$*/bin/pytest $(PARALLEL) $(API_TESTS)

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
