PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode
# Two test processes: lowering is single-threaded, and timing tests compare layers within one run.
PYTEST := -m pytest -n 2 --dist loadfile
export ETPROF_SAMPLES ?= $(wildcard $(abspath ../shared/samples))

.PHONY: demo lab test lint test-slow test-thorough test-devices zoo bench
.PHONY: test-install test-wheel test-1.5 test-1.5-short

demo: .venv/ready
	$(BIN)/python examples/demo.py out/demo.html

lab: .venv/ready
	$(BIN)/jupyter trust notebooks/*.ipynb
	$(BIN)/jupyter lab notebooks

test: lint
	$(BIN)/python $(PYTEST)

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/ready
	$(BIN)/python $(PYTEST) --dist load -m 'slow and not thorough'

test-thorough: .venv/ready
	$(BIN)/python $(PYTEST) --dist load -m thorough

# One at a time, since they share this machine as their device.
test-devices: .venv/ready .tools/arm64/ready
	$(BIN)/python -m pytest -m device

test-install: $(UV)
	PYTHON=$(PYTHON) tests/install.sh wheel git conda

test-wheel: $(UV)
	PYTHON=$(PYTHON) UV_CONSTRAINT=$(CURDIR)/constraints.txt tests/install.sh wheel

test-1.5: .venv-1.5/ready
	.venv-1.5/bin/python $(PYTEST)

# What leans most on the toolchain's private names, its files and its bindings.
test-1.5-short: .venv-1.5/ready
	.venv-1.5/bin/python -m pytest tests/upstream/test_shortcuts.py tests/measure/test_timing.py \
		tests/formats/test_against_upstream.py

zoo: .venv/ready
	$(BIN)/python benchmarks/zoo.py

bench: .venv/ready
	$(BIN)/python benchmarks/bench.py

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.venv/ready: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[dev]'
	touch $@

.tools/arm64/ready: tests/devices/remote/arm64.sh constraints.txt | $(UV)
	rm -rf .tools/arm64
	UV=$(UV) tests/devices/remote/arm64.sh .tools/arm64
	touch $@

.venv-1.5/ready: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-1.5
	grep -v torch constraints.txt > .venv-1.5/constraints.txt
	$(INSTALL) --python .venv-1.5 --constraint .venv-1.5/constraints.txt \
		'executorch==1.5.1' 'torch==2.14.*' playwright pypdf transformers --editable '.[test,dask]'
	touch $@
