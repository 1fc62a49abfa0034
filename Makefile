PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= .venv-oldest
PYTEST := -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder --durations 10 -q
# A process never frees a compiled program, and has no room for those of all the tests. So they run in two halves.
SECOND_HALF := tests/lists tests/logs tests/models tests/online tests/replay tests/runners tests/serving
in_halves = $(1) $(PYTEST) $(TESTS) $(addprefix --ignore=,$(SECOND_HALF)) && $(1) $(PYTEST) $(TESTS) $(SECOND_HALF)
run_tests = $(if $(filter tests tests/% -k,$(TESTS)),$(1) $(PYTEST) $(TESTS),$(call in_halves,$(1)))
GPU_TESTS := tests/contracts/test_every_agent.py tests/replay tests/runners tests/serving/test_export_agents.py

QUICK_TESTS := tests/losses tests/logs tests/compiling tests/test_spaces.py tests/replay/test_replay.py tests/envs/test_reading.py

.PHONY: demo quick docs test test-install test-oldest test-older-server gpu-check lint speed

demo: $(VENV)/.base
	$(BIN)/python examples/quick_start.py

test: $(VENV)/.test
	$(call run_tests,$(BIN)/python)

quick: $(VENV)/.test
	$(BIN)/python $(PYTEST) $(QUICK_TESTS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

test-install:
	$(PYTHON) tools/check_install.py

test-oldest: $(OLDEST)/.installed
	$(call run_tests,$(OLDEST)/bin/python)

# What the newest TensorFlow exports must run in the oldest one's runtime, since Serving's releases come later.
test-older-server: $(VENV)/.test $(OLDEST)/.installed
	SERVING_PYTHON=$(OLDEST)/bin/python $(BIN)/python -m pytest -q --exhaustive tests/serving/test_export_agents.py -k cpp

gpu-check: $(VENV)/.test
	$(BIN)/python -m pip install --quiet "tensorflow[and-cuda]"
	$(BIN)/python benchmarks/reliability/check_device.py
	TF_FORCE_GPU_ALLOW_GROWTH=true $(BIN)/python -m pytest -q --compiled $(or $(TESTS),$(GPU_TESTS))

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: $(VENV)/.speed
	$(BIN)/python benchmarks/speed/compare.py

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The pins are setup.cfg's own floors, so there is no second list to keep in step.
$(OLDEST)/.installed: setup.cfg
	$(PYTHON) -m venv $(OLDEST)
	sed -nE 's/^ +([a-z0-9-]+)(\[[a-z]+\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable ".[test]"
	touch $@

.PRECIOUS: $(VENV)/.%
