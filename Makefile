BIN := .venv/bin

.PHONY: setup demo test test-slow test-accelerator

# EXTRA is cpu, cuda12, cuda13 or tpu. By default it suits this machine, or its cluster.
setup:
	@PYTHON="$(PYTHON)" EXTRA="$(EXTRA)" tools/setup.sh

demo: setup
	$(BIN)/pdisco train --config=demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not slow"

test-slow: setup
	$(BIN)/pytest --numprocesses=2 -m slow

test-accelerator: setup
	PDISCO_TEST_ACCELERATOR=1 $(BIN)/pytest -m accelerator
