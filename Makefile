PYTHON ?= python3
BIN := .venv/bin
SHARED_DATA := ../shared/data/coco-mini

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/bfdet demo

test: .venv/installed lint
ifeq ($(wildcard $(SHARED_DATA)),)
	@echo "Leaving out the tests on coco-mini: $(SHARED_DATA) is not here."
	$(BIN)/pytest -m "not realdata"
else
	$(BIN)/pytest
endif

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
