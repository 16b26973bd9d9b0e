PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The lit tests look for python and filecheck on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-all lint

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py build

test: SELECTION := -m "not sweep"
test test-all: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --complete $(SELECTION)
	$(BIN)/lit -sv lit_tests

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@
