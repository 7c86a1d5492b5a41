# Everything is installed in $(VENV), and built in place.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_TOOLS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
CPP_FILES = $(shell find csrc examples tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test build lint format generated bench fuzz sanitize clean

demo: build
	$(BIN)/opreg demo

test: $(VENV)/.dev build
	$(BIN)/pytest -q -n auto --maxprocesses 8

build: $(VENV)/.installed
	$(BIN)/python setup.py -q build_ext --inplace

lint: $(VENV)/.dev build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: $(VENV)/.dev
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

generated: $(VENV)/.dev build
	$(BIN)/opreg ops --markdown > docs/operators.md
	$(BIN)/opreg ops --stubs > opreg/ops.pyi
	$(BIN)/python -m opreg.onnx.importer.coverage docs/onnx.md

bench: build
	$(BIN)/python -m benchmarks

SEED ?= $(shell date +%s)
fuzz: $(VENV)/.dev build
	$(BIN)/python -m opreg.testing.sweep --examples 30 --mutations 60 --seed $(SEED)
	OPREG_EXAMPLES=100 OPREG_SEED=$(SEED) $(BIN)/pytest -q tests/io/test_reader_fuzzing.py

sanitize: $(VENV)/.dev build
	PYTHON=$(BIN)/python tools/sanitize address
	PYTHON=$(BIN)/python tools/sanitize thread

clean:
	rm -rf build dist opreg/*.so opreg/include opreg/cmake

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(BUILD_TOOLS)
	@echo "Compiling opreg. The first build takes a few minutes."
	$(BIN)/pip install -q --no-build-isolation -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install -q --no-build-isolation -e ".[dev]"
	touch $@
