PYTHON ?= python3
BIN := .venv/bin
# The tests' packages are compiled on first use, and the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

# The lowest over the cards, with its dot dropped; empty where there is no NVIDIA driver.
lowest = $(shell nvidia-smi --query-gpu=$(1) --format=csv,noheader 2>/dev/null | grep -o '$(2)' | tr -d . | sort -n | head -1)
DRIVER := $(call lowest,driver_version,^[0-9]\+)
CAPABILITY := $(or $(call lowest,compute_cap,^[0-9]\+\.[0-9]),0)
# CUDA 13 needs driver 580, and compute capability 7.5.
GPU_EXTRA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 -a $(CAPABILITY) -ge 75 ] && echo cuda13 || echo cuda12))
# Where there is no card, the simulated one needs DALI and CuPy 14.3, which is built for CUDA 12.
TEST_EXTRA := $(or $(GPU_EXTRA),cuda12)
# PyTorch is the reference. To be timed on a card that takes cuda12, it must be a release built for CUDA 12:
# for 12.8, or before compute capability 7.0, for 12.6.
TORCH := $(if $(filter cuda12,$(GPU_EXTRA)),$(shell [ $(CAPABILITY) -ge 70 ] && echo 2.10.0 || echo 2.7.1),2.13.0)
REFERENCE := .venv/reference/installed-$(TORCH)
WINDOWS_TESTS ?= tests/checkpoint tests/cli tests/files tests/pipelines tests/training \
	tests/test_api_train.py tests/test_guest.py tests/test_released.py tests/test_systems.py

.PHONY: demo test test-all test-installs test-windows lint types imports browser bench gpu-report

demo: .venv/installed
	$(BIN)/alexnet-cupy demo

test: lint types imports browser $(REFERENCE)
	$(BIN)/pytest -n 2 --dist worksteal

test-all:
	ALL_TESTS=1 $(MAKE) test

test-installs: .venv/installed-for-tests
	ALL_INSTALLS=1 $(BIN)/pytest tests/test_install.py

test-windows: .cache/windows/ready
	sh tests/windows.sh install
	sh tests/windows.sh run alexnet-cupy demo
	sh tests/windows.sh run python -m pytest -n 2 --dist worksteal $(WINDOWS_TESTS)

.cache/windows/ready: pyproject.toml
	sh tests/windows.sh setup
	touch $@

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: .venv/installed-for-tests
	for system in linux win32 darwin; do \
		$(BIN)/mypy -p alexnet_cupy --platform $$system --cache-dir .mypy_cache/$$system || exit; \
	done

imports: .venv/installed-for-tests
	$(BIN)/lint-imports --no-cache --no-logo

# The tests open reports in Chromium: the system's, which root can install, or else Playwright's own.
browser: .venv/installed-for-tests
	command -v chromium \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; } \
		|| $(BIN)/playwright install --only-shell chromium

bench: .venv/installed-for-tests $(REFERENCE)
	$(BIN)/python -m benchmarks.versus_pytorch

gpu-report: .venv/installed-for-tests $(REFERENCE)
	$(BIN)/python -m benchmarks.gpu_report $(PARTS) $(if $(PHOTOS),--photos "$(PHOTOS)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".$(if $(GPU_EXTRA),[$(GPU_EXTRA)])"
	touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile "setuptools>=77" -e ".[test,$(TEST_EXTRA)]"
	touch $@

# PyTorch brings CUDA libraries of its own, which the loader would take for the product's if they lay in site-packages.
# So it gets a folder at the end of Python's path, where pip and `import nvidia` must not see them either.
$(REFERENCE): | .venv/installed-for-tests
	rm -rf .venv/reference
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target .venv/reference torch==$(TORCH)
	rm -rf .venv/reference/nvidia_*.dist-info .venv/reference/cuda_*.dist-info .venv/reference/nvidia/__init__.py
	echo ../../../reference > "$$(echo .venv/lib/python3*/site-packages)/reference.pth"
	touch $@
