# Each target sets up the environment that it needs. To use one of your own, pass PYTHON=/path/to/python.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
PEER_PYTHON ?= .venv-parity/bin/python
JOBS := $(shell nproc)
# Compiling the CUDA kernels takes minutes, so these targets do it only where there is a card to run them.
export MEGAC_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo 0)
export PYTHONPATH := $(CURDIR)
requirements = $(shell python3 tools/requirements.py $(1))
C_FILES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh' '*.cc')

.PHONY: build sim test test-long lint parity bench clean

build: $(if $(filter $(VENV)/%,$(PYTHON)),$(VENV)/ready)
	$(PYTHON) setup.py -q build_ext --inplace

sim:
	$(MAKE) -s -j$(JOBS) -f tests/cudasim/Makefile

test: build sim
	$(PYTHON) -m pytest -q -n $(JOBS)

test-long: build sim
	$(PYTHON) -m pytest -q -m long

lint: build
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	clang-format --dry-run -Werror $(C_FILES)
	$(PYTHON) tools/check_c.py

parity: build $(if $(filter .venv-parity/%,$(PEER_PYTHON)),.venv-parity/ready)
	$(PEER_PYTHON) -m pytest -q tests/parity -o addopts=--import-mode=importlib

# BENCH holds arguments for benchmarks/run.py; BENCH=--write puts the results in docs/performance.md.
bench: build $(if $(filter .venv-parity/%,$(PEER_PYTHON)),.venv-parity/ready)
	PEER_PYTHON=$(PEER_PYTHON) $(PYTHON) benchmarks/run.py $(BENCH)

clean:
	rm -rf build dist out megac/lib megac/*.so

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(@D)/bin/python -m pip install -q $(call requirements,all lint)
	touch $@

.venv-parity/ready: pyproject.toml
	python3 -m venv .venv-parity
	$(@D)/bin/python -m pip install -q $(call requirements,parity)
	touch $@
