PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Empty for the newest versions that the Python allows.
CONSTRAINTS ?= --constraint constraints.txt
TESTS ?= tests

.PHONY: demo test test-slow lint

demo: $(VENV)/.installed
	$(BIN)/qmix fit examples/macdonell_1902.csv --family t --weights weight
	$(BIN)/qmix fit examples/anes_1996.csv --ordinal --columns selfLR,PID,educ,vote

test: $(VENV)/.developing
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(TESTS)

test-slow: $(VENV)/.developing
	$(BIN)/pytest -n 2 -m slow $(TESTS)

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python $(CONSTRAINTS) --editable .
	touch $@

$(VENV)/.developing: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python $(CONSTRAINTS) --editable ".[numpyro,plot,sklearn]" --group test --group lint
	touch $@
