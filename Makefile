# Each target sets up the environment that it needs. To use one of your own, pass PYTHON=/path/to/python.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
PEER_PYTHON ?= .venv-parity/bin/python
JOBS := $(shell nproc)
# Compiling the CUDA kernels takes minutes, so these targets do it only where there is a card to run them.
export MEGAC_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo 0)
# setup.py compiles a library whole when any of its files changes, so ccache saves most of a rebuild.
ifneq ($(shell command -v ccache),)
export CC := $(if $(filter default,$(origin CC)),ccache )$(CC)
export CXX := $(if $(filter default,$(origin CXX)),ccache )$(CXX)
endif
export PYTHONPATH := $(CURDIR)
# Many container images set this. The tests start Python hundreds of times, and each start would compile every module.
unexport PYTHONDONTWRITEBYTECODE
requirements = $(shell python3 tools/requirements.py $(1))
# What installs the extras and dependency groups that are named, unless PYTHON is the caller's own.
needs = $(if $(filter $(VENV)/%,$(PYTHON)),$(addprefix $(VENV)/has-,$(1)))
C_FILES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh' '*.cc')
KERNEL_LOG := build/kernels-ran.log
NVCC_GROUP := $(if $(shell command -v nvcc),,nvcc)
ALL_GROUPS := all notebook test lint release sass $(NVCC_GROUP)
REPORT ?= out/gpu-check.md

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: environment parity-environment build sim demo test test-long test-sanitizers test-asan test-tsan install-check
.PHONY: lint parity bench cuda-check gpu-wheels gpu-check clean

# Installs all that the checks need, in one call of pip. After it they install nothing, and can run side by side.
environment: $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install -q --no-compile $(call requirements,$(ALL_GROUPS))
	touch $(addprefix $(VENV)/has-,$(ALL_GROUPS))

parity-environment: $(if $(filter .venv-parity/%,$(PEER_PYTHON)),.venv-parity/ready)

build: $(call needs,notebook $(if $(filter 1,$(MEGAC_CUDA)),$(NVCC_GROUP)))
	$(PYTHON) setup.py -q build_ext --inplace

sim:
ifeq ($(shell command -v $(lastword $(CXX))),)
	@echo "There is no C++ compiler, so the tests that run CUDA kernels in the simulator will be skipped."
else
	$(MAKE) -s -j$(JOBS) -f tests/cudasim/Makefile PYTHON=$(PYTHON)
endif

demo: build
	$(PYTHON) examples/demo.py

test: $(call needs,all) build sim
	: > $(KERNEL_LOG)
	CUDASIM_KERNEL_LOG="$(CURDIR)/$(KERNEL_LOG)" $(PYTHON) -m pytest -q -n $(JOBS) --durations 10
	$(PYTHON) tools/check_kernels_ran.py $(KERNEL_LOG)

test-long: $(call needs,all cuda lm-eval) build sim
	$(PYTHON) -m pytest -q -m long
	$(MAKE) test-asan test-tsan

test-sanitizers: $(call needs,all) build
	$(PYTHON) tools/sanitize.py quick

test-asan: $(call needs,all) build sim
	$(PYTHON) tools/sanitize.py address -n $(JOBS)

test-tsan: $(call needs,all) build
	$(PYTHON) tools/sanitize.py thread

# Installs the last commit, for the Python that INSTALL_PYTHON names if it is set.
install-check: $(call needs,test release)
	$(PYTHON) -m pytest -q tests/install --confcutdir tests/install -o addopts=-ra

lint: $(call needs,all lint) build
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(PYTHON))lint-imports --no-cache
	@clang-format --dry-run -Werror $(C_FILES)
	$(PYTHON) tools/check_c.py

parity: build parity-environment
	$(PEER_PYTHON) -m pytest -q tests/parity -o addopts=--import-mode=importlib

# BENCH holds arguments for benchmarks/run.py; BENCH=--write puts the results in docs/performance.md.
bench: $(call needs,all bench) build sim parity-environment
	PEER_PYTHON=$(PEER_PYTHON) $(PYTHON) benchmarks/run.py $(BENCH)

cuda-check: $(call needs,sass $(NVCC_GROUP))
	MEGAC_CUDA=1 $(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) tools/check_cuda.py

# For gpu-check on a machine without a network: the dependencies that GPU images tend to lack, for that machine's Python.
GPU_PYTHON_VERSION ?= 3.12
gpu-wheels:
	python3 -m pip download -q --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest build/wheels msgspec

# Needs no network, so it installs nothing: without a .venv it takes the machine's own Python. STEPS names some steps.
gpu-check:
	$(or $(shell command -v $(PYTHON)),python3) tools/gpu_check.py "$(REPORT)" $(if $(STEPS),--steps $(STEPS))

clean:
	rm -rf build dist out megac/lib megac/*.so

$(VENV)/bin/pip:
	@python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("megac needs Python 3.11 or later as python3")'
	python3 -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(@D)/bin/python -m pip install -q --no-compile $(call requirements,$*)
	touch $@

.venv-parity/ready: pyproject.toml
	python3 -m venv .venv-parity
	$(@D)/bin/python -m pip install -q --no-compile $(call requirements,parity)
	touch $@
