# Each target but check-gpu makes the virtual environment that it needs. .venv has the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
FLOORS_VENV ?= .venv-floors
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
KERNEL_SOURCES := setup.py $(wildcard sat/kernels/csrc/*)
PYTEST_FLAGS := --numprocesses 2 --dist loadfile
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)
# Compiling only the modules that get imported saves minutes, if Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-install test-floors check-gpu lint bench

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

# First each form of the package, with and without a compiler. Then as a stranger installs it: away from the source,
# with the newest that pyproject.toml admits of all but torch.
test-install: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/test_installs.py
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; $(PYTHON) -m venv "$$away/venv"; \
	"$$away/venv/bin/pip" install --quiet --no-compile --constraint constraints.txt torch; \
	"$$away/venv/bin/pip" install --quiet --no-compile .; \
	cp examples/demo.py "$$away"; cd "$$away"; venv/bin/python demo.py

# The quick tests, on the oldest versions that pyproject.toml admits. transformers refuses the oldest of two
# packages, so those lie in a folder of their own, and get a second run of tests that do not import it.
test-floors: $(FLOORS_VENV)/.installed-floors
	OMP_NUM_THREADS=1 $(FLOORS_VENV)/bin/python -m pytest $(PYTEST_FLAGS) -m "not slow"
	PYTHONPATH=$(abspath $(FLOORS_VENV))/oldest OMP_NUM_THREADS=1 $(FLOORS_VENV)/bin/python -m pytest $(PYTEST_FLAGS) \
		-m "not slow" tests/resources tests/checkpoint/test_checksums.py tests/test_stored_formats.py

# Installs and downloads nothing: a GPU machine often has its own torch, and no network.
check-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.check_gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python benchmarks/mixins.py
	$(BIN)/python benchmarks/hooks.py
	$(BIN)/python benchmarks/masks.py
	$(BIN)/python benchmarks/padding.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/hybrids.py
	$(BIN)/python benchmarks/encoders.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/checksums.py
	$(BIN)/python benchmarks/agreement.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/dry_run.py
	$(BIN)/python benchmarks/async_save.py
	$(BIN)/python benchmarks/mae.py
	$(BIN)/python benchmarks/image_index.py

# torch goes first, so that DeepSpeed's set-up finds it.
$(VENV)/.installed: pyproject.toml constraints.txt $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@

$(FLOORS_VENV)/.installed-floors: pyproject.toml constraints-floors.txt $(KERNEL_SOURCES)
	test -x $(FLOORS_VENV)/bin/python || $(PYTHON) -m venv $(FLOORS_VENV)
	$(FLOORS_VENV)/bin/python -m pip install --quiet --no-compile --constraint constraints-floors.txt torch
	$(FLOORS_VENV)/bin/python -m pip install --quiet --no-compile --constraint constraints-floors.txt \
		--editable '.[serve]' pytest pytest-xdist transformers peft psutil openai
	$(FLOORS_VENV)/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target $(FLOORS_VENV)/oldest \
		safetensors==0.6.1 huggingface_hub==0.34.0
	touch $@
