PYTHON ?= python3.15
# More extras for .venv, such as cuda.
EXTRAS ?=
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
EXAMPLES := tests/test_docs.py tests/test_notebooks.py

.PHONY: demo test test-examples lint docs benchmarks check

demo: .venv/plot.installed
	$(BIN)/losscast predict --alpha 0.7 --beta 0.7 --width 1600 --steps 1e5 --simulate --plot demo.png

test: .venv/test.installed $(EXTRAS:%=.venv/%.installed)
	$(PYTEST) $(EXAMPLES:%=--ignore=%)

test-examples: .venv/test.installed $(EXTRAS:%=.venv/%.installed)
	$(PYTEST) --dist load $(EXAMPLES)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright src
	$(BIN)/lint-imports

docs: .venv/docs.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

benchmarks: .venv/plot.installed $(EXTRAS:%=.venv/%.installed)
	$(BIN)/python benchmarks/least_squares.py
	$(BIN)/python benchmarks/sweeps.py
	$(BIN)/python benchmarks/everything.py

check: test test-examples benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
