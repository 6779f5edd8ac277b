# Each target does its own set-up. `make PYTHON=python3.12 ...` picks the interpreter.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# pip compiles no bytecode, since most of torch is never imported. Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = -m pytest -q -n auto --maxprocesses 16 --dist worksteal
RECORDED := bench/results/h100.json
OLDEST_TRITON := 3.6.0
OTHER_TRITON := 3.8.0
TRITON_COMPILE_TESTS := $(foreach name,binaries cluster epilogues fused loss packed quantised,tests/compile/test_$(name).py) \
	tests/unit/test_internals.py
KERNEL_TESTS := tests/interpreter/test_kernels.py tests/interpreter/test_vector.py

# A Python that can already run the package is used as it is; any other gets the virtual one.
CHECK := import importlib.metadata as m, jinja2, matplotlib, numpy, rich; \
	v = lambda name: tuple(map(int, m.version(name).split(".")[:2])); \
	assert v("torch") >= (2, 11) and v("triton") >= (3, 6)
ifeq ($(shell $(PYTHON) -c '$(CHECK)' 2>/dev/null && echo ready),ready)
RUN := $(PYTHON)
else
RUN := $(BIN)/python
SETUP := $(VENV)/installed
endif

.PHONY: bench test test-every-config lint test-gpu table record
.PHONY: test-pinned test-oldest test-newest

HAS_GPU := from triton_gemm.core.device import current_gpu; raise SystemExit(current_gpu() is None)

# With no GPU nothing can be timed, so the recorded run is rendered too.
bench: $(SETUP)
	$(RUN) -m triton_gemm bench --suite quick
	@$(RUN) -c '$(HAS_GPU)' || \
		{ echo; $(RUN) -m triton_gemm report $(RECORDED) --out bench-results/recorded-h100; }

# With the Triton that torch pins, then the oldest, then the newest unless that is the pinned one.
# The repeats are short, so they run side by side, in one process each.
REPEATED := -m each_triton -n 0
test: $(VENV)/installed
	$(MAKE) -j2 lint test-pinned
	$(MAKE) -j2 --output-sync test-oldest test-newest

test-every-config:
	$(MAKE) test CONFIGS=--every-config REPEATED=--every-config

# Each core has a worker already, and idle threads would spin.
test-pinned test-oldest test-newest: export OMP_NUM_THREADS := 1
test-pinned test-oldest test-newest: export CUDA_VISIBLE_DEVICES :=

test-pinned: $(VENV)/installed
	$(BIN)/python $(PYTEST) $(CONFIGS) tests/unit tests/interpreter tests/compile

test-oldest: $(VENV)/installed $(VENV)/triton-oldest
	PYTHONPATH=$(CURDIR)/$(VENV)/triton-oldest \
		$(BIN)/python $(PYTEST) $(REPEATED) $(KERNEL_TESTS) $(TRITON_COMPILE_TESTS)

test-newest: $(VENV)/installed $(VENV)/triton-newest
	test "$$($(BIN)/pip show triton | grep ^Version)" = \
		"$$(PYTHONPATH=$(VENV)/triton-newest $(BIN)/pip show triton | grep ^Version)" || \
		PYTHONPATH=$(CURDIR)/$(VENV)/triton-newest \
		$(BIN)/python $(PYTEST) $(REPEATED) $(TRITON_COMPILE_TESTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that sanitize or hang a child wait until the others have left the GPU.
# Nsight Compute needs it wholly to itself.
test-gpu: $(SETUP)
	$(RUN) -c 'import torch; assert torch.cuda.is_available(), "this target needs a GPU"'
	$(RUN) $(PYTEST) tests/gpu tests/interpreter -m "not own_process"
	$(RUN) $(PYTEST) tests/gpu -m own_process --ignore tests/gpu/test_ladder.py
	$(RUN) $(PYTEST) tests/gpu/test_ladder.py -m own_process -n 0

# These two replace files that the project ships, and need an H100.
# The table leaves out the suites that are judged untuned, and has the suite fp32 again as "ieee".
table: $(SETUP)
	mkdir -p bench-results
	sed -E '/^(weight-only|symmetric|complex|long-k)/d; /^fp32,mm,fp32,/{p; s//fp32,mm,ieee,/}' \
		triton_gemm/workloads/suites.csv > bench-results/table.csv
	TRITON_GEMM_STORE=bench-results/h100.jsonl $(RUN) -m triton_gemm tune --shapes bench-results/table.csv
	mv bench-results/h100.jsonl triton_gemm/tuning/tables/h100.jsonl

# The arguments are a benchmark with its options, the end of its file's name, and its Triton.
# One that misses a target ends with 3, and is published all the same.
measure = PYTHONPATH=$(CURDIR)/$(VENV)/triton-$(or $(3),oldest) \
	$(RUN) -m bench.$(1) --out $(RECORDED:.json=$(2).json) || test $$? = 3

record: $(SETUP) $(VENV)/triton-oldest $(VENV)/triton-other
	$(call measure,run,)
	$(call measure,mixed --suite layers,-layers)
	$(call measure,mixed --suite prefill,-prefill)
	$(call measure,mixed,-mixed)
	$(call measure,means,-means,other)
	$(call measure,enabled,-programs)
	$(call measure,models,-models)
	$(call measure,waits,-waits)
	$(call measure,waits --cores 2,-waits-two-cores)
	$(call measure,weight_only,-weight-only)
	$(call measure,quantized_models,-quantized-models)
	$(call measure,epilogues,-epilogues)
	$(call measure,training,-training)
	$(call measure,less_work,-less-work)
	$(RUN) -m bench.publish

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@

$(VENV)/triton-oldest: | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --no-deps --no-compile --target $@ triton==$(OLDEST_TRITON)

$(VENV)/triton-other: | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --no-deps --no-compile --target $@ triton==$(OTHER_TRITON)

$(VENV)/triton-newest: | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --no-deps --no-compile --target $@ triton
