PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# `ray up` gives the nodes these versions.
RECORD_VERSIONS := $(BIN)/python clusters/versions.py > clusters/versions.txt

.PHONY: run test test-cluster test-docs test-installed test-rendering lint bench install

run: $(INSTALLED)
	$(BIN)/python studies/ablation_affines.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Needs root or sudo, and installs servers with apt.
test-cluster: $(INSTALLED)
	tests/cluster/run.sh $(VENV) $(ARGS)

test-docs: $(INSTALLED)
	$(BIN)/pytest -m docs --numprocesses 2 tests/test_docs.py $(ARGS)

# Installs the wheel into a new environment, so it needs a package registry.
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

# Needs cifar_fs, eurosat and crop_diseases, under FSRAY_DATA or ARGS='--data DIR'.
bench: $(INSTALLED)-bench
	$(BIN)/python -m benchmarks $(ARGS)

install: $(INSTALLED)
	$(RECORD_VERSIONS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]'
	$(RECORD_VERSIONS)
	touch $@

$(INSTALLED)-bench: $(INSTALLED)
	$(BIN)/pip install --editable '.[bench]'
	touch $@
