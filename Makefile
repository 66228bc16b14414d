# DATA names a data set and ARGS holds more keys: make rl-mlpr DATA=flickr8k ARGS="size=small"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
RECIPES := pretrain-xe pretrain-embedding pretrain-sn rl-scst rl-mlpr rl-haf rl-best vlm-xe rl-vlm
STUDY ?= rewards
KEYS = $(if $(DATA),"data=$(DATA)") $(ARGS)
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
NEEDS_NOTHING := not real_data and not kills and not browser

# make would take size=small as a variable of its own, and train without it.
KEY_PATTERNS := $(addsuffix %,a b c d e f g h i j k l m n o p q r s t u v w x y z)
STRAY := $(strip $(foreach name,$(filter $(KEY_PATTERNS),$(.VARIABLES)),$(if $(filter command,$(origin $(name))),$(name)=$($(name)))))
ifneq ($(STRAY),)
$(error Keys go in ARGS, as in: make $(MAKECMDGOALS) ARGS="$(STRAY)")
endif

PYTHON_VERSION := $(shell cat .python-version)
# Fails unless the Python $(1) is new enough, with the advice $(2).
require_python = $(1) -c 'import sys; sys.version_info >= tuple(map(int, "$(PYTHON_VERSION)".split("."))) or \
  sys.exit("captionrl needs Python $(PYTHON_VERSION) or newer, and $(1) is %d.%d. $(2)" % sys.version_info[:2])'

.PHONY: help install test test-slow lint bench ablate $(RECIPES)

help:
	@echo 'make RECIPE [DATA=...] [ARGS="key=value ..."]   train; with no DATA, on generated scenes'
	@echo '  recipes: $(RECIPES)'
	@echo 'make ablate [STUDY=...] [DATA=...] [ARGS=...]   compare rows over several seeds'
	@echo 'make test      run the quick tests, or those that ARGS picks; test-slow runs the others'
	@echo 'make lint      ruff, mypy and import-linter'
	@echo 'make bench     time every stage and command on generated data'
	@echo 'make install   only create .venv, as every other target does on first use'

install: $(READY)

$(READY): pyproject.toml .python-version
	@if test -x $(BIN)/python; then \
	  $(call require_python,$(BIN)/python,Delete .venv and run make again.); \
	else \
	  $(call require_python,$(PYTHON),Install it and name it: make PYTHON=python$(PYTHON_VERSION)) && $(PYTHON) -m venv .venv; \
	fi
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(RECIPES): $(READY)
	$(BIN)/captionrl train $@ $(KEYS)

ablate: $(READY)
	$(BIN)/captionrl ablate $(STUDY) $(KEYS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

test: $(READY)
	$(if $(ARGS),$(BIN)/pytest $(ARGS),$(IN_PARALLEL) -m "not slow and $(NEEDS_NOTHING)")

test-slow: $(READY)
	$(IN_PARALLEL) -m "slow and $(NEEDS_NOTHING)"

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
