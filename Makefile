# Each target makes the environment that it needs. Pass options with ARGS="...".
PYTHON ?= python3
# The tests start hundreds of processes, each of which would compile Treadle's source again.
unexport PYTHONDONTWRITEBYTECODE
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
# With an NVIDIA card, the GPU's targets install what drives it.
CARD := $(if $(shell command -v nvidia-smi),$(VENV)/.cuda)

# Under an emulator, a test that hangs ends its process. With SLICE=1, only the first tests of each list run.
EMULATED := -m pytest -n 2 -p no:cacheprovider -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true
ON_BOTH := tests/backends/test_tour.py::test_on_this_machine tests/runtime/test_platform.py
ON_WINDOWS := $(ON_BOTH) "tests/release/test_docs.py::test_blocks[README.md]" tests/cli/test_demo.py::test_it_learns \
	tests/storage/test_storage.py tests/runtime/test_code_cache.py::test_code_is_linked_beside_large_arrays \
	$(if $(SLICE),,tests/release/test_stored.py tests/runtime/test_code_cache.py tests/runtime/test_threads.py tests/runtime/test_streams.py tests/runtime/test_memory.py \
	tests/runtime/test_faults.py tests/runtime/test_exit.py tests/runtime/test_program_cache.py tests/core \
	tests/backends/test_vector_math.py tests/ops/test_complex.py tests/ops/test_numerics.py tests/export/test_dumps.py)
ON_ARM := $(ON_BOTH) $(if $(SLICE),,tests/runtime/test_threads.py tests/runtime/test_streams.py \
	tests/compiler/test_matmul.py::test_bytes_are_multiplied_exactly_four_at_a_time)

.PHONY: demo test test-slow test-peers test-gpu test-windows test-arm test-install test-oldest lint bench bench-gpu clean

demo: $(BIN)/treadle
	$(BIN)/treadle demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m "slow and not peer and not download and not gpu" $(ARGS)

test-peers: $(VENV)/.peers
	$(BIN)/python -m pytest -n 2 -m "peer or download" $(ARGS)

test-gpu: $(VENV)/.test-gpu $(CARD)
	$(BIN)/python -m pytest -n 2 -m "gpu or any_device" --device gpu $(if $(SLICE),--part 0/4) $(ARGS)

test-windows: | $(BIN)/pip
	$(BIN)/python tools/emulate.py windows $(EMULATED) $(ON_WINDOWS) $(ARGS)

test-arm: | $(BIN)/pip
	$(BIN)/python tools/emulate.py arm $(EMULATED) $(ON_ARM) $(ARGS)

test-install: $(VENV)/.test
	$(BIN)/python -m pytest -m install $(ARGS)

test-oldest: | $(BIN)/pip
	$(BIN)/python tools/oldest.py > $(VENV)/oldest.txt
	PIP_CONSTRAINT=$(VENV)/oldest.txt $(MAKE) test test-slow VENV=$(VENV)-oldest

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 src/treadle/runtime/platform
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)
ifeq ($(ARGS),)
	for script in sweeps dynamic scaling sublinear startup decoding language sentences imported ranks; do $(BIN)/python benchmarks/$$script.py || exit; done
endif

bench-gpu: $(VENV)/.bench $(VENV)/.opencl $(CARD:%=%-peers)
	$(BIN)/python benchmarks/gpu.py

clean:
	rm -rf $(VENV) $(VENV)-oldest .venv-windows .venv-arm .mypy_cache .ruff_cache .pytest_cache .import_linter_cache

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
