# Every target sets up what it needs in $(VENV). Only Python 3.11+ and make are assumed.
PYTHON ?= python3
VENV ?= .venv
CARDS ?= .venv-cards
TORCH ?= .venv-torch
BIN = $(VENV)/bin
# Compiling bytecode is most of an installation's time, and Python does it for what is really imported.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --editable

.PHONY: demo test test-slow test-optimised test-torch torch-env lint docs bench compile-check cards-env clean

demo: $(VENV)/.base
	$(BIN)/fljax run runs/quickstart.yaml

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 $(ARGS)

test-slow: $(VENV)/.extras
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow and not torch"

# The other targets turn XLA's optimiser off, to compile sooner.
test-optimised: $(VENV)/.dev
	TEST_OPTIMISED=1 $(BIN)/pytest -n 2 -m optimised

test-torch: torch-env
	$(TORCH)/bin/pytest -n 2 -m "torch and not slow" $(ARGS)

# PyTorch takes gigabytes, and Flower pins many libraries, so they have an environment of their own.
torch-env:
	@$(MAKE) --no-print-directory VENV=$(TORCH) $(TORCH)/.torch

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.docs
	$(BIN)/python scripts/write_methods.py
	$(BIN)/python scripts/write_study_file.py
	$(BIN)/python scripts/result_tables.py
	$(BIN)/python scripts/result_figures.py
	$(BIN)/mkdocs build

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks $(ARGS)

compile-check: cards-env
	$(CARDS)/bin/python scripts/compile_check.py $(ARGS)

# XLA's GPU compiler takes 1 GB and looks for a card whenever JAX starts, so it has an environment of its own.
cards-env:
	@$(MAKE) --no-print-directory VENV=$(CARDS) $(CARDS)/.cards

clean:
	rm -rf $(VENV) $(CARDS) $(TORCH) build dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fljax needs Python 3.11+: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[dev]"
	@touch $@ $(VENV)/.base

$(VENV)/.cards: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[cards]"
	@touch $@

$(VENV)/.torch: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[dev,torch,flower]" torchvision transformers mlflow-skinny sqlalchemy alembic optuna
	@touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[docs]"
	@touch $@ $(VENV)/.base

$(VENV)/.extras: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[dev,tfds,ray,tensorboard]" nbclient
	@touch $@ $(VENV)/.dev $(VENV)/.base
