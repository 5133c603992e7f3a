# `make lab` and `make test` set up all that they need. PYTHON picks the interpreter, and
# JAX_EXTRA an accelerator: `make lab JAX_EXTRA=cuda13` or `make lab JAX_EXTRA=tpu`.

# By default, the newest released Python on PATH or in pyenv that can make a virtual environment.
PYENV_ROOT ?= $(HOME)/.pyenv
PYTHONS = $(wildcard $(addsuffix /python3.[0-9][0-9],$(subst :, ,$(PATH))) $(PYENV_ROOT)/versions/3.*/bin/python3)
DESCRIBE = import ensurepip, sys; assert sys.version_info.releaselevel == "final"; print(sys.hexversion, sys.executable)
NEWEST = $(shell for python in python3 $(PYTHONS); do $$python -c '$(DESCRIBE)' 2>/dev/null; done | sort -n | tail -n 1 | cut -d ' ' -f 2-)
PYTHON ?= $(or $(NEWEST),python3)
VENV ?= .venv
JAX_EXTRA ?=
# Set this to 1 to compile for a TPU too, with libtpu. Otherwise nothing asks for that package.
TPU_COMPILER ?=
# Where `lab.install_compilers()` puts them.
COMPILERS := $(VENV)-compilers
# The targets of `make compile-check`.
CARDS ?= T4 A100 H100 B200 v5e $(if $(findstring --full,$(ARGS)),L4 A10G H200 RTX_5090 v6e)
BIN := $(VENV)/bin
READY := $(VENV)/ready$(JAX_EXTRA)

.PHONY: lab install extras test lint bench lessons site compilers compile-check records colab-check device-check

# Each open lesson is a process, so none may take most of a GPU's memory for itself.
# JupyterLab drops the sliders of a half-run lesson on a reload, unless it trusts that lesson.
# `python` must be the course's own, in a cell and in JupyterLab's terminal.
lab: export XLA_PYTHON_CLIENT_PREALLOCATE ?= false
lab: export COURSE_ENV := $(abspath $(VENV))
lab: export PATH := $(abspath $(BIN)):$(PATH)
lab: TERMINAL = {"shell_command": ["bash", "--rcfile", "$(abspath tools/terminal.bashrc)"]}
lab: $(READY)
	$(BIN)/jupyter trust notebooks/*.ipynb
	$(BIN)/jupyter lab notebooks/01_hello_pallas.ipynb --ServerApp.root_dir=. --ServerApp.terminado_settings='$(TERMINAL)' $(ARGS)

install: $(READY)

# With these, `make test` also runs the manual's Flax layer, and tests/tools can drive Chromium.
extras: $(READY)
	$(BIN)/python -m pip install -r requirements-extras.txt

# An accelerator serves one process at a time, also if an earlier command installed it.
# Most of the time goes on compiling small programs, so lessons and tests share a cache of them.
test: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/jax-cache
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS ?= 0
test: $(READY)
	$(BIN)/python -m pytest --nbmake $(if $(JAX_EXTRA)$(wildcard $(VENV)/ready?*),,-n 2 --dist worksteal) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m pallas_lab.bench $(ARGS)

lessons: $(READY)
	$(BIN)/python -m tools.save_lessons $(ARGS)

# A warning, such as a broken link, fails the build.
site: $(READY)
	$(BIN)/python -m pip install --quiet -r requirements-site.txt
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs --doctree-dir .site/doctrees . .site/html
	cp .site/html/README.html .site/html/index.html

device-check: $(READY)
	$(BIN)/python -m tools.device_check $(ARGS)

compilers: $(READY)
	$(BIN)/python -m pallas_lab.compilers --for-tests
	$(if $(TPU_COMPILER),$(BIN)/python -m pip --python $(COMPILERS)/bin/python install -r $(COMPILERS)/requirements.txt "jax[tpu]")

# One run for each card, since Mosaic GPU keeps the first architecture that a process sees.
# Without the first variable, libtpu would ask a cloud metadata server what machine it is on.
# The compilers' packages go before the course's, so their environment stays as a reader has it.
compile-check: export TPU_SKIP_MDS_QUERY = 1
compile-check: export JAX_PLATFORMS = cpu
compile-check: compilers
	for card in $(CARDS); do PYTHONPATH=$$(echo $(abspath $(COMPILERS))/lib/python3*/site-packages) $(BIN)/python -m pytest tests/cards --card $$card -n 2 --dist worksteal $(ARGS) || exit; done

records: compilers
	$(BIN)/python -m tools.records $(ARGS)

colab-check:
	$(PYTHON) -m tools.colab_check $(ARGS)

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "The course needs Python 3.11 or newer. Try: make lab PYTHON=python3.13")'
	$(PYTHON) -m venv $(@D)

$(READY): $(VENV)/pyvenv.cfg requirements.txt
	$(BIN)/python -m pip install -r requirements.txt $(if $(JAX_EXTRA),"jax[$(JAX_EXTRA)]")
	touch $@
