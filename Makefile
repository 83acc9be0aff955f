BIN := .venv/bin

.PHONY: setup demo test test-slow test-gpu-compile test-accelerator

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
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m slow

# The CUDA libraries get an environment of their own, so that they change nothing in .venv.
.venv-cuda/.installed: pyproject.toml | setup
	$(BIN)/python -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --editable ".[cuda13]"
	touch $@

# The paper's recipe on every kind of card, and then the other recipes that need the most on the smallest.
test-gpu-compile: .venv-cuda/.installed
	.venv-cuda/bin/python tools/compile_for_gpu.py cub --cards 2080ti t4 h100 --devices 1 4
	.venv-cuda/bin/python tools/compile_for_gpu.py cub:fast flowers prototypes_cub --cards 2080ti --devices 1
	.venv-cuda/bin/python tools/compile_for_gpu.py baselines/evalprotopnet --cards h100 --devices 4

test-accelerator: setup
	PDISCO_TEST_ACCELERATOR=1 $(BIN)/pytest -m accelerator
