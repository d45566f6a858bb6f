# Each target makes the environment that it needs. Pass options with ARGS="...".
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
# With an NVIDIA card, the GPU's targets install what drives it.
CARD := $(if $(shell command -v nvidia-smi),$(VENV)/.cuda)

.PHONY: demo test test-peers test-gpu test-install test-oldest lint bench bench-gpu clean

demo: $(BIN)/treadle
	$(BIN)/treadle demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-peers: $(VENV)/.peers
	$(BIN)/python -m pytest -n 2 -m "peer or download" $(ARGS)

test-gpu: $(VENV)/.test-gpu $(CARD)
	$(BIN)/python -m pytest -n 2 -m "gpu or any_device" --device gpu $(ARGS)

test-install: $(VENV)/.test
	$(BIN)/python -m pytest -m install $(ARGS)

test-oldest: | $(BIN)/pip
	$(BIN)/python tools/oldest.py > $(VENV)/oldest.txt
	PIP_CONSTRAINT=$(VENV)/oldest.txt $(MAKE) test VENV=$(VENV)-oldest

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)
ifeq ($(ARGS),)
	for script in sweeps dynamic scaling sublinear startup decoding language sentences imported ranks; do $(BIN)/python benchmarks/$$script.py || exit; done
endif

bench-gpu: $(VENV)/.bench $(VENV)/.opencl $(CARD:%=%-peers)
	$(BIN)/python benchmarks/gpu.py

clean:
	rm -rf $(VENV) $(VENV)-oldest .mypy_cache .ruff_cache .pytest_cache .import_linter_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Treadle needs Python 3.11 or later: try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(BIN)/treadle: pyproject.toml | $(BIN)/pip
	$(INSTALL) .

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@

.PRECIOUS: $(BIN)/pip
