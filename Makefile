PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
IN_PARALLEL := --numprocesses 2 --dist loadfile

# Python compiles just the modules that are used, once. pip would take a minute over all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-full gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "offbeat needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/offbeat train --config examples/demo/job.yaml

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(IN_PARALLEL) -m 'not slow'

test-full: lint
	$(BIN)/pytest $(IN_PARALLEL)

# For a GPU machine's own Python. docs/scaling.md lists the few packages that it needs.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_FLAGS)
