PYTHON ?= python3
TORCH ?= torch==2.13.0
# On Linux, PyPI's torch brings gigabytes of CUDA. With no NVIDIA GPU it comes from here instead, unless this is empty.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
# Python 3.11 gets ArviZ 0.23, so 1.x is installed beside it for a second run of its tests.
ARVIZ1 := arviz==1.3.0 arviz-base==1.3.1 arviz-stats==1.3.3 arviz-plots==1.3.2 lazy-loader
BIN := .venv/bin
# The tests of the device code. Processes take turns at a GPU, so the whole suite would be far slower there.
GPU_TESTS := capture captured_sweeps triton geweke matching swaps kernels nuts ssem em fit

.PHONY: demo test lint docs gpu

demo: .venv/installed
	$(BIN)/pyro-shuffle demo

# The tests start many processes, and each would compile the package anew if it could keep no bytecode.
test: export PYTHONDONTWRITEBYTECODE =
test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)
	OMP_NUM_THREADS=1 PYTHONPATH=.venv/arviz1 $(BIN)/python -m pytest -n 2 tests/test_arviz.py tests/test_saving.py::test_arviz_opens_the_file $(ARGS)

# For a machine with a GPU and about 16 cores: make gpu TORCH=torch
gpu: .venv/ready
	$(BIN)/python benchmarks/devices.py --device cuda
	$(BIN)/python benchmarks/permanents.py --device cuda
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 14 --device cuda $(GPU_TESTS:%=tests/test_%.py) $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs-ready
	$(BIN)/python website/build.py
	@echo "Open build/site/index.html in a browser."

# Torch goes in first, so that its build is chosen here. A wheel among pip's own find-links comes before any index.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	@if [ -n "$(TORCH_CPU_INDEX)" ] && [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --no-deps --no-index "$(TORCH)" 2>/dev/null || \
		$(BIN)/pip install --no-deps --retries 1 --timeout 20 --index-url "$(TORCH_CPU_INDEX)" "$(TORCH)" || \
		echo "Torch's CPU build could not be fetched, so pip takes its usual one, which brings CUDA."; \
	fi
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/ready: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	# Triton's interpreter checks the GPU kernel on a CPU. Its wheels are for Linux.
	[ "$$(uname)" != Linux ] || $(BIN)/pip install --quiet --no-deps triton
	$(BIN)/pip install --quiet --upgrade --target .venv/arviz1 --no-deps --ignore-requires-python $(ARVIZ1)
	touch $@

.venv/docs-ready: .venv/ready
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@
