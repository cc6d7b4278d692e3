PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
VENV_CREATED := $(VENV)/.python-$(PYTHON_VERSION)
INSTALLED := $(VENV)/.installed
# The uv on the PATH, or else one that the rule below installs in the clone.
LOCAL_UV := $(if $(shell command -v uv),,.tools/bin/uv)
UV := $(or $(LOCAL_UV),uv)
# Without bytecode, every stage imports twice as slowly wherever Python cannot write it.
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode --constraint requirements.lock
PYTEST_PARALLEL := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
SERVICES := .services
POSTGRESQL ?= $(lastword $(wildcard /usr/lib/postgresql/*/bin))

.PHONY: run test test-servers test-team test-gpu lint format install lock
.PHONY: worker-dependencies serving-dependencies package

run: $(INSTALLED) | data  ## Default data, every flow, a champion
	@git rev-parse --git-dir >/dev/null 2>&1 || $(BIN)/dvc config --local core.no_scm true
	$(BIN)/hffsl run

test: $(INSTALLED)
	$(PYTEST_PARALLEL)

test-servers: $(INSTALLED)  ## `hffsl up` and its web pages
	$(PYTEST_PARALLEL) tests/e2e -m servers

test-team: $(INSTALLED) $(SERVICES)/bin/weed  ## On PostgreSQL, S3 and workers, which it starts
	PATH="$(CURDIR)/$(SERVICES)/bin:$(POSTGRESQL):$$PATH" $(BIN)/pytest tests/distributed -m team

test-gpu: $(INSTALLED)  ## On a CUDA device
	$(BIN)/pytest tests/gpu -m gpu

# Ruff's cache keeps a file's result when a module that it imports is moved.
lint: $(INSTALLED)
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

install: $(INSTALLED)

lock: | $(VENV_CREATED)  ## The latest release of every dependency in pyproject.toml
	$(UV) pip compile pyproject.toml --quiet --upgrade --extra dev --universal \
		--python $(BIN)/python --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate --output-file requirements.lock

# The Dockerfile's steps.
worker-dependencies: | $(VENV_CREATED)
	$(INSTALL) --requirement requirements.lock

serving-dependencies: | $(VENV_CREATED)
	$(INSTALL) --torch-backend cpu --requirement requirements-serving.txt

package: | $(VENV_CREATED)
	$(INSTALL) --no-deps .

$(INSTALLED): pyproject.toml requirements.lock $(VENV_CREATED) | $(LOCAL_UV)
	$(INSTALL) --quiet --editable ".[dev]"
	@touch $@

# uv finds an installed interpreter of this version, or downloads one.
$(VENV_CREATED): | $(LOCAL_UV)
	@$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) $(VENV) || { \
		echo "error: install Python $(PYTHON_VERSION) as python$(PYTHON_VERSION) on the PATH, and rerun make" >&2; \
		exit 1; }
	@touch $@

# Run from /, because pyenv's python3 fails beside a .python-version that it has not installed.
.tools/bin/uv:
	@(cd / && python3 -m venv "$(CURDIR)/.tools") && .tools/bin/python -m pip install --quiet uv || { \
		echo "error: install uv (https://docs.astral.sh/uv/), or python3 with its venv module, and rerun make" >&2; \
		exit 1; }

$(SERVICES)/bin/weed:
	micromamba create --yes --quiet --prefix ./$(SERVICES) --override-channels -c conda-forge seaweedfs

data: | $(INSTALLED)
	$(BIN)/hffsl fill
