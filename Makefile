# Ray has no build for a later Python.
PYTHON ?= python$(shell cat .python-version)
CONDA ?= $(firstword $(foreach program,micromamba mamba conda,$(shell command -v $(program))))
SHARED_DATA := ../shared/data/coco-mini
# Only conda-forge has detectron2 and SeaweedFS. Without them the tests run in a plain environment, and say what they left out.
TEST_ENV := $(if $(CONDA),.conda,.venv)
BIN := $(TEST_ENV)/bin

.PHONY: demo test lint pytest long-test

demo: .venv/installed
	.venv/bin/bfdet demo

test: lint pytest

pytest: $(TEST_ENV)/installed
ifeq ($(CONDA),)
	@echo "Leaving out the tests on detectron2 and S3: there is no micromamba, mamba or conda."
endif
ifeq ($(wildcard $(SHARED_DATA)),)
	@echo "Leaving out the tests on coco-mini: $(SHARED_DATA) is not here."
	$(BIN)/pytest -m "not realdata"
else
	$(BIN)/pytest
endif

long-test: $(TEST_ENV)/installed
	$(BIN)/pytest benchmarks/checks

lint: $(TEST_ENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.conda/bin/python: environment.yml
	rm -rf .conda
	$(CONDA) env create --yes --quiet --prefix $(CURDIR)/.conda --file environment.yml
	touch $@

# torch comes from conda-forge here, so its pins do not apply.
.conda/installed: .conda/bin/python pyproject.toml constraints.txt
	grep -v '^torch' constraints.txt > .conda/constraints.txt
	.conda/bin/pip install --quiet --constraint .conda/constraints.txt --editable '.[dev]'
	touch $@
