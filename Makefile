# Every target sets up its own environment in .venv: Python 3.11+ and make are enough.
PYTHON ?= python3
VENV ?= .venv
RUNTIME ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of Python processes, which should not each compile the project.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint crds docs

demo: $(VENV)/.export  ## Tune all-MiniLM-L6-v2 on a text file, and get an embedding from its endpoint
	PATH="$(abspath $(BIN)):$$PATH" examples/demo.sh

check: lint  ## Static checks and the unit tests, in under two minutes: for before each commit
	$(BIN)/pytest -q -n 2 --dist worksteal tests/unit

test: lint  ## Static checks, and the tests that need no cluster
	$(BIN)/pytest -q -n 2 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

crds: $(VENV)/.dev  ## Write the CRDs from the models in enginetune.api
	$(BIN)/python -m enginetune.api.crd crds charts/enginetune/crds

docs: $(VENV)/.dev  ## Write the pages of options and of fields from their declarations
	$(BIN)/python -m enginetune.backends.manual docs/options.md
	$(BIN)/python -m enginetune.cli.manual docs/fields.md

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[$(RUNTIME),openvino,data,serve]'
	touch $@

$(VENV)/.export: $(VENV)/.runtime
	$(BIN)/pip install -q -c constraints.txt -e '.[export]'
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install -q -c constraints.txt -e '.[operator,export,dev]'
	touch $@

include release.mk
include tests/e2e/e2e.mk
