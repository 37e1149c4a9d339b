# Each target makes the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
# Compiling only the modules that get imported saves minutes, if Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-install lint bench

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

# As a stranger installs it: away from the source, with the newest that pyproject.toml admits of all but torch.
test-install:
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; $(PYTHON) -m venv "$$away/venv"; \
	"$$away/venv/bin/pip" install --quiet --no-compile --constraint constraints.txt torch; \
	"$$away/venv/bin/pip" install --quiet --no-compile .; \
	cp examples/demo.py "$$away"; cd "$$away"; venv/bin/python demo.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python benchmarks/mixins.py
	$(BIN)/python benchmarks/hooks.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/agreement.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/mae.py
	$(BIN)/python benchmarks/image_index.py

# torch goes first, so that DeepSpeed's set-up finds it.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
