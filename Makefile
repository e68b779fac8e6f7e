PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin

# The build of JAX for this machine: cuda, cuda12 or tpu, or empty for a CPU.
ACCELERATOR ?= $(shell $(PYTHON) pkg/rematlab/runtime/accelerators.py)

# uv installs several times faster than pip. It is taken from PATH, or else put into the environment.
# It does not read pip's settings: with an index of your own, set INSTALLER=pip. If it fails, pip tries.
INSTALLER ?= uv
UV = $(or $(shell command -v uv),$(BIN)/uv)
install_with_uv = { test -x "$(UV)" || $(install_with_pip) uv; } && "$(UV)" pip install --quiet --python "$(BIN)/python"
install_with_pip = "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-compile
PACKAGES = --constraint constraints.txt --editable '.$(1)'

# Imports are several times slower without bytecode. This leaves out the packages' own tests.
define install
$(install_with_$(INSTALLER)) $(PACKAGES) || { test $(INSTALLER) = uv && $(install_with_pip) $(PACKAGES); }
-"$(BIN)/python" -m compileall -qq -j 0 -x '/tests/' "$(VENV)/lib" pkg
touch "$@"
endef

.PHONY: all install test test-slow lint acceptance benchmark docs verify-bundle

all: $(VENV)/.installed
	"$(BIN)/python" -m snakemake --cores all

install: $(VENV)/.installed-dev

# One worker more than two cores have, since some tests mostly wait for Slurm or for a lock.
test: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -n 3 --dist worksteal $(PYTEST_ARGS)

test-slow: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -n 3 --dist worksteal -m slow $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/snakefmt" --check Snakefile workflow
	"$(BIN)/python" -m snakemake --lint

acceptance: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -m acceptance -s $(PYTEST_ARGS)

benchmark: $(VENV)/.installed
	"$(BIN)/python" -m benchmarks.kernels

docs: $(VENV)/.installed-dev
	"$(BIN)/python" -m tools.reference
	"$(BIN)/python" -m mkdocs build

# The machine that the bundle is for: its Python, and what `uname -m` prints there.
BUNDLE_PYTHON ?= 3.12
BUNDLE_PROCESSOR ?= x86_64
BUNDLE ?= dist/verify-bundle

verify-bundle: | $(BIN)/python
	"$(BIN)/python" tools/verify_bundle/build.py --python "$(BUNDLE_PYTHON)" --processor "$(BUNDLE_PROCESSOR)" "$(BUNDLE)"

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rematlab needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,$(patsubst %,[%],$(ACCELERATOR)))

$(VENV)/.installed-dev: $(VENV)/.installed
	$(call install,[$(EXTRAS)])
