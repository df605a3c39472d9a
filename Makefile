PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed
LOCK := requirements.lock
UV := $(shell command -v uv)
ifneq ($(UV),)
NEW_VENV := uv venv --seed --allow-existing --python $(PYTHON) $(VENV)
ADD := uv pip install --python $(VENV) --constraint $(LOCK) --editable
else
NEW_VENV := $(PYTHON) -m venv $(VENV)
ADD := $(BIN)/pip install --constraint $(LOCK) --editable
endif
# `ray up` gives the nodes these versions.
RECORD_VERSIONS := $(BIN)/python clusters/versions.py > clusters/versions.txt
# What the GPU benchmark imports beyond torch and torchvision. Add to it where a machine lacks more.
GPU_WHEELS ?= pydantic cloudpickle filelock joblib psutil requests safetensors matplotlib pyarrow

# Every worker and every test's command would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SLOW := -m 'slow and not cluster'

.PHONY: run test test-slow test-cluster test-docs test-installed test-rendering lint coverage \
	docs lock bench gpu-wheels install

run: $(RUNNABLE)
	$(BIN)/python studies/ablation_affines.py $(ARGS)

test: $(INSTALLED)
	$(PYTEST) $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) $(SLOW) $(ARGS)

# Needs root or sudo, and installs servers with apt.
test-cluster: $(INSTALLED)
	tests/cluster/run.sh $(VENV) $(ARGS)

test-docs: $(INSTALLED)
	$(BIN)/pytest -m docs --numprocesses 2 tests/test_docs.py $(ARGS)

# Installs the wheel beside the oldest libraries that it takes, so it needs a package registry.
test-installed: $(INSTALLED)
	$(BIN)/pytest -m installed tests/test_installed.py $(ARGS)

# Needs Chromium and pdflatex with booktabs.
test-rendering: $(INSTALLED)
	$(BIN)/pytest -m rendering $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

coverage: $(INSTALLED)
	$(PYTEST) --cov --cov-report= $(ARGS)
	$(PYTEST) $(SLOW) --cov --cov-append --cov-report term:skip-covered --cov-report html $(ARGS)

# Any warning, such as of a link that leads nowhere, is an error.
docs: $(INSTALLED)
	$(BIN)/python docs/generate.py
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs site

# Needs uv. It keeps the locked versions that still fit, unless ARGS=--upgrade.
lock:
	uv pip compile --quiet pyproject.toml --all-extras --python-version 3.11 \
		--python-platform x86_64-manylinux_2_28 --no-annotate \
		--custom-compile-command 'make lock' --output-file $(LOCK) $(ARGS)

# Needs cifar_fs, eurosat and crop_diseases, under FSRAY_DATA or ARGS='--data DIR'.
bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks $(ARGS)

# For benchmarks/gpu.sh, on a Linux machine with that Python.
GPU_PYTHON ?= 3.12
gpu-wheels: $(INSTALLED)
	rm -rf benchmarks/wheels
	$(BIN)/pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--dest benchmarks/wheels $(GPU_WHEELS)

install: $(INSTALLED)
	$(RECORD_VERSIONS)

$(RUNNABLE): pyproject.toml $(LOCK)
	$(NEW_VENV)
	$(ADD) .
	$(RECORD_VERSIONS)
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(ADD) '.[dev]'
	$(RECORD_VERSIONS)
	touch $@

$(INSTALLED)-bench: $(INSTALLED)
	$(ADD) '.[bench]'
	touch $@
