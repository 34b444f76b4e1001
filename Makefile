# Each target sets up what it needs in .venv, with the tested versions of constraints.txt.

SUPPORTED = import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt --editable
# TORCH=cpu, or another of PyTorch's builds such as cu126, replaces the default one with its 3 GB of CUDA libraries.
TORCH_INDEX = https://download.pytorch.org/whl/$(TORCH)
INSTALL_TORCH = $(if $(TORCH),$(BIN)/python -m pip install --index-url $(TORCH_INDEX) $(shell grep '^torch==' constraints.txt))

# A second family of loops for `make results`, if it is there. scripts/loops.py says what the file holds.
OTHER_LOOPS ?= $(wildcard ../shared/plants/loops.py)

.PHONY: demo demo-plant install test test-seeds test-slow lint peers bench results gpu

demo: $(VENV)/.base
	$(BIN)/rrl train algo=cql env=pendulum-mixed env.observe=positions train.steps=4000 eval.episodes=50
	@echo "(to have rrl on your PATH, first run: source $(BIN)/activate)"

demo-plant: OUT := runs/demo-plant-$(shell date +%Y%m%d-%H%M%S)
demo-plant: $(VENV)/.all
	$(BIN)/python -m rrl.envs.building $(OUT)/historian.csv
	cp examples/building.yaml $(OUT)/plant.yaml
	$(BIN)/rrl inspect env=$(OUT)/plant.yaml out=$(OUT)/inspect.png
	$(BIN)/rrl fit env=$(OUT)/plant.yaml out=$(OUT)/world
	$(BIN)/rrl train env=$(OUT)/plant.yaml algo=model_based world.path=$(OUT)/world out=$(OUT)/policy
	$(BIN)/rrl compare runs=$(OUT)/policy
	$(BIN)/rrl export run=$(OUT)/policy out=$(OUT)/policy.onnx

install: $(VENV)/.all

test: $(VENV)/.all
	$(BIN)/python -m pytest --numprocesses 2

test-seeds: $(VENV)/.all
	for seed in 0 1 2 3 4; do RRL_TEST_SEED=$$seed $(BIN)/python -m pytest --numprocesses 2 -m learning || exit 1; done

test-slow: $(VENV)/.all
	$(BIN)/python -m pytest --numprocesses 2 -m slow -rP

lint: $(VENV)/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: peers
	$(BIN)/python scripts/benchmark.py peers
	for what in small imagine plant; do $(BIN)/python scripts/common_runs.py $$what || exit 1; done

results: $(VENV)/.all $(VENV)/peers/d3rlpy/.made
	$(BIN)/python scripts/results.py
	$(INSTALL) '.[industrial]'
	$(BIN)/python scripts/plants.py
	$(BIN)/python scripts/loops.py $(if $(OTHER_LOOPS),--other $(OTHER_LOOPS))

peers: $(VENV)/.all $(VENV)/peers/torchrl/.made $(VENV)/peers/d3rlpy/.made

gpu: $(VENV)/.all
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
	$(BIN)/python -m pytest tests/training/test_cuda.py
	$(BIN)/python scripts/benchmark.py gpu

$(VENV)/peers/%/.made: scripts/peers/%.txt constraints.txt | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --requirement $< $$(grep '^torch==' constraints.txt)
	touch $@

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "rrl needs Python 3.11 to 3.13. Name one: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL_TORCH)
	$(INSTALL) .
	touch $@

$(VENV)/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL_TORCH)
	$(INSTALL) '.[all,dev]'
	touch $@ $(VENV)/.base
