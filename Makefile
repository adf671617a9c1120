PYTHON ?= python3
TORCH ?= torch==2.13.0
# Python 3.11 gets ArviZ 0.23, so 1.x is installed beside it for a second run of its tests.
ARVIZ1 := arviz==1.3.0 arviz-base==1.3.1 arviz-stats==1.3.3 arviz-plots==1.3.2 lazy-loader
BIN := .venv/bin

.PHONY: demo test lint docs gpu

demo: .venv/ready
	$(BIN)/pyro-shuffle demo

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 $(ARGS)
	OMP_NUM_THREADS=1 PYTHONPATH=.venv/arviz1 $(BIN)/python -m pytest -n 2 tests/test_arviz.py tests/test_saving.py::test_arviz_opens_the_file $(ARGS)

# For a machine with a GPU and about 16 cores: make gpu TORCH=torch
gpu: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 14 --device cuda --ignore tests/test_tutorials.py --ignore tests/test_docs.py
	$(BIN)/python benchmarks/permanents.py --device cuda
	$(BIN)/python benchmarks/devices.py --device cuda

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs-ready
	$(BIN)/python website/build.py
	@echo "Open build/site/index.html in a browser."

# Torch goes in first, so that TORCH chooses its build.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	# Triton's interpreter checks the GPU kernel on a CPU. Its wheels are for Linux.
	[ "$$(uname)" != Linux ] || $(BIN)/pip install --quiet --no-deps triton
	$(BIN)/pip install --quiet --upgrade --target .venv/arviz1 --no-deps --ignore-requires-python $(ARVIZ1)
	touch $@

.venv/docs-ready: .venv/ready
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@
