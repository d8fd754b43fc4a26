PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench

demo: .venv/.runtime
	$(BIN)/permlm demo

test: .venv/.development
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.development
	$(BIN)/python benchmarks/speed.py $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) .
	@touch $@

.venv/.development: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.runtime
