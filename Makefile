PYTHON ?= python3
BIN := .venv/bin

# Empty where there is no NVIDIA driver. CUDA 13 needs release 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
GPU_EXTRA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
# Where there is no card, the simulated one needs DALI and CuPy 14.3, which is built for CUDA 12.
TEST_EXTRA := $(or $(GPU_EXTRA),cuda12)

.PHONY: demo test test-installs lint types bench gpu-report

demo: .venv/installed
	$(BIN)/alexnet-cupy demo

test: lint types
	$(BIN)/pytest -n 2 --dist worksteal

test-installs: .venv/installed-for-tests
	ALL_INSTALLS=1 $(BIN)/pytest tests/test_install.py

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow the package-dir mapping, so it reads the unpacked wheel.
types: .venv/installed-for-tests
	rm -rf build
	$(BIN)/python -m build --wheel --no-isolation --outdir build/dist --quiet
	$(BIN)/python -m zipfile -e build/dist/*.whl build/wheel
	cd build/wheel && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p alexnet_cupy

bench: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.versus_pytorch

gpu-report: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.gpu_report $(if $(PHOTOS),--photos "$(PHOTOS)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".$(if $(GPU_EXTRA),[$(GPU_EXTRA)])"
	touch $@

# PyTorch goes first and alone: its CUDA build pins helper packages that the reference model never uses,
# and pip would otherwise refuse CuPy's.
.venv/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import torch; assert torch.__version__.startswith('2.13.0')" 2>/dev/null \
		|| $(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet "setuptools>=77" -e ".[test,$(TEST_EXTRA)]"
	touch $@
