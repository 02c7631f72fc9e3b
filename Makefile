PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: setup test lint demo pins

setup: $(VENV)/ready

$(VENV)/ready: pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[kubernetes]' --group dev
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/digits/demo.sh

pins: setup
	$(BIN)/uv pip compile --upgrade --quiet --no-header --no-annotate --python-version 3.11 --all-extras --group dev \
		pyproject.toml --output-file constraints.txt

-include packaging/*.mk benchmarks/*.mk tests/*.mk
