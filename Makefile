PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test test-all test-gpu lint docs

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: setup
	$(BIN)/prunelab fit --config configs/quickstart.yaml

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not gpu'

test-all: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: setup
	@$(BIN)/python -c 'import sys, torch; torch.accelerator.is_available() or sys.exit("torch finds no GPU.")'
	$(BIN)/pytest --numprocesses 4 -m gpu tests/devices tests/runtime
	$(BIN)/python -m experiments.gpu.run

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: setup
	$(BIN)/mkdocs build
