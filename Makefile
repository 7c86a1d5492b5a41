# Everything is installed in $(VENV), and built in place.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_TOOLS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
BUILD_DIR = build/$(shell $(BIN)/python -c 'import sys; print(sys.implementation.cache_tag)')
CPP_FILES = $(shell find csrc examples tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
QUICK_TESTS := tests/graph tests/inference tests/io tests/runtime/test_executor.py \
  tests/runtime/test_workspace.py tests/train/test_training.py tests/test_everyday_use.py \
  tests/ops/test_defaults.py --ignore tests/io/test_reader_fuzzing.py \
  --ignore tests/graph/test_growth.py

.PHONY: demo test quick build debug hooks lint format generated docs bench fuzz sanitize wheel \
  check-wheel compatibility clean

demo: build
	$(BIN)/opreg demo

# PyTorch is imported first, because its tests would skip themselves if it were broken.
test: $(VENV)/.torch build
	$(BIN)/python -c "import opreg.torch"
	$(BIN)/pytest -q -rs -n auto --maxprocesses 8

quick: $(VENV)/.dev build
	$(BIN)/pytest -q -x $(QUICK_TESTS)

build: $(VENV)/.installed
	$(BIN)/python setup.py -q build_ext --inplace
	@ln -sf $(BUILD_DIR)/compile_commands.json .

# It stays installed until the next `make build`, which most targets run.
debug: $(VENV)/.installed
	OPREG_BUILD_DIR=$(BUILD_DIR)-debug CMAKE_ARGS="$(CMAKE_ARGS) -DCMAKE_BUILD_TYPE=Debug" \
	  $(BIN)/python setup.py -q build_ext --inplace

hooks: $(VENV)/.dev
	$(BIN)/pre-commit install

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
	$(BIN)/python tools/generate.py
	$(BIN)/python -m opreg.onnx.importer.coverage > docs/reference/onnx-operators.md

# Any warning, such as a broken link, is an error. The site is left in build/site.
docs: $(VENV)/.torch build
	$(BIN)/mkdocs build

bench: build
	$(BIN)/python -m benchmarks

SEED ?= $(shell date +%s)
fuzz: $(VENV)/.dev build
	$(BIN)/python -m opreg.testing.sweep --examples 30 --mutations 60 --seed $(SEED)
	OPREG_EXAMPLES=100 OPREG_SEED=$(SEED) $(BIN)/pytest -q tests/io/test_reader_fuzzing.py

sanitize: $(VENV)/.dev build
	PYTHON=$(BIN)/python tools/sanitize address
	PYTHON=$(BIN)/python tools/sanitize thread

DIST ?= dist
# The wheel is built from the sdist, which shows that nothing is missing from that.
wheel: $(VENV)/.packaging
	rm -rf build/wheel
	$(BIN)/pyproject-build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir $(DIST) build/wheel/*.whl
	mv build/wheel/*.tar.gz $(DIST)

# It compiles only one file again, and links the other objects of `make build`.
check-wheel: $(VENV)/.torch build
	$(MAKE) wheel DIST=build/wheel/checked CMAKE_ARGS="$(CMAKE_ARGS) \
	  -DOPREG_REUSE_BUILD='$(abspath $(BUILD_DIR))' -DOPREG_COMPILE_ONLY=^csrc/core/registry"
	PYTHON=$(BIN)/python tools/check-wheel build/wheel/checked/*.whl

compatibility: $(VENV)/.packaging build
	PYTHON=$(BIN)/python tools/compatibility

clean:
	rm -rf build dist opreg/*.so opreg/*.dylib opreg/include opreg/cmake compile_commands.json

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(BUILD_TOOLS)
	@echo "Compiling opreg. The first build takes a few minutes."
	$(BIN)/pip install -q --no-build-isolation -e .
	touch $@

$(VENV)/.packaging:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q build auditwheel patchelf
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install -q --no-build-isolation -e ".[dev]"
	touch $@

# Apart from the other tools, since it is large and only the tests need it.
$(VENV)/.torch: $(VENV)/.dev
	$(BIN)/pip install -q torch==2.13.0 onnxscript
	touch $@
