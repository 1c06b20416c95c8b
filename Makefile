# PYTHON names the interpreter of a new environment. Unset: scripts/find-python selects it.
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks wheel-check environment

demo: $(VENV)/installed
	$(BIN)/rail-afterburner demo

# Each worker has one thread, and the tests of threading ask for more. Many tests start a new Python, so compile first.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute examples/*.ipynb

wheel-check:
	PYTHON="$(PYTHON)" bash .ci/check-wheel

$(VENV)/installed: pyproject.toml | environment
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | environment
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed

# An existing environment is kept if its Python is supported, and is otherwise created again.
environment:
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 13), (3, 14)))' 2>/dev/null || { \
	  interpreter="$(PYTHON)"; [ -n "$$interpreter" ] || interpreter=$$(sh scripts/find-python) || exit 1; \
	  "$$interpreter" -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV); }
