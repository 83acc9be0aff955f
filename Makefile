PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-accelerator

setup: .venv/.installed

# The extra for this machine's GPU or TPU, if it has one, is added to the development tools.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	extra=$$($(BIN)/python -m pdisco_jax.runtime.hardware) && \
	$(BIN)/python -m pip install --quiet --editable ".[dev$${extra:+,$$extra}]"
	touch $@

demo: setup
	$(BIN)/pdisco train --config=demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-accelerator: setup
	PDISCO_TEST_ACCELERATOR=1 $(BIN)/pytest -m accelerator
