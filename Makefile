PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
OPTIONS := $(if $(DATA),--data "$(DATA)") $(STUDY)

.PHONY: experiments experiments-full test lint bench stress constraints

experiments: $(READY)
	$(BIN)/python -m experiments $(OPTIONS)

experiments-full: $(READY)
	$(BIN)/python -m experiments --full $(OPTIONS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: $(READY)
	$(BIN)/python -m experiments.bench $(BENCH)

stress: $(READY)
	$(BIN)/python -m experiments.stress

# Pin what is installed now. Run it under the oldest supported Python.
constraints: $(READY)
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
