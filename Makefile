# Every target does its own set-up, in .venv/.
BIN := .venv/bin

.PHONY: demo test test-slow lint format dev clean

demo:
	@bash scripts/setup.sh
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

test-slow: dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m slow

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
	rm -rf .venv .tools .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist
