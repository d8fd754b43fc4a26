PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
INSTALLED_FROM := pyproject.toml constraints.txt $(wildcard src/permlm/kernels/cpu/native/*.[ch])

.PHONY: demo serve test test-windows test-arm lint docs bench gpu-report

demo: .venv/.runtime
	$(BIN)/permlm demo

serve: .venv/.runtime
	$(BIN)/permlm serve $(ARGS)

test: .venv/.development
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Wine crashes soon after torch throws a C++ exception, with or without permlm, so the test of that is left out.
test-windows:
	tools/emulate.sh windows -m pytest -k "not test_a_step_that_fails" $(ARGS)

# QEMU lacks an instruction that PyTorch's own quantiser uses.
test-arm:
	tools/emulate.sh arm -m pytest -k "not test_pytorchs_quantiser" $(ARGS)

lint: .venv/.development node_modules
	npx eslint src/permlm/page
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.development
	$(BIN)/python tools/update_docs.py

bench: .venv/.development
	$(BIN)/python benchmarks/speed/speed.py $(ARGS)

gpu-report: .venv/.development
	$(BIN)/python benchmarks/speed/gpu_report.py $(ARGS)

node_modules: package.json
	npm install --silent --no-package-lock
	@touch $@

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.runtime: $(INSTALLED_FROM) | .venv/pyvenv.cfg
	$(INSTALL) .
	@touch $@

.venv/.development: $(INSTALLED_FROM) | .venv/pyvenv.cfg
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.runtime
