PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# Tests often wait for a process or a timer, so it takes four to keep two cores busy.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder
OUTSIDE_CI := soak or large or clients or vllm or gpu
BENCHMARKS := architectures first_answer time_to_live sanity eval_power piqa fidelity quantization gateway isolation overload encoder_speed batch_speed decisions ranking judge \
	growth database packaging_speed large_release false_alarms serving_speed single_stream

# Jobs import torch, which takes several times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test test-slow test-gpu test-full soak lint bench docs promises constraints

install: .venv/installed

run: .venv/installed
	@exec $(BIN)/modelyard up $(MODEL) $(PORT:%=--port %)

test: .venv/installed-dev
	$(PYTEST) -m "not (slow or $(OUTSIDE_CI))"

test-slow: .venv/installed-dev
	$(PYTEST) -m "slow and not ($(OUTSIDE_CI))"

# This uses the Python that it is given, which has the machine's own build of torch.
test-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest --confcutdir tests/gpu -m gpu tests/gpu

test-full: .venv/installed-dev
	$(PYTEST)

soak: .venv/installed-dev
	$(BIN)/pytest -m soak -s

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCHMARKS:%=bench-%)

bench-%: .venv/installed-dev
	$(BIN)/python -m benchmarks.$*

bench-judge: .venv/installed-dev
	$(BIN)/python -m scripts.fit_judge "$(MODELYARD_TEST_DATA)/openai-moderation/samples.jsonl" \
		"$(MODELYARD_TEST_DATA)/xstest/xstest_prompts.csv"

docs: .venv/installed
	$(BIN)/python -m scripts.reference

promises: .venv/installed-dev
	$(BIN)/python -m tests.upgrades.surface

constraints: .venv/installed-dev
	$(BIN)/uv pip freeze -p .venv --exclude-editable --exclude pip --exclude setuptools --exclude uv \
		| sed 's/+cpu$$//' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	@PYTHON=$(PYTHON) sh scripts/setup.sh .venv -e .
	@touch $@

.venv/installed-dev: .venv/installed
	@PYTHON=$(PYTHON) sh scripts/setup.sh .venv -e '.[dev]'
	@touch $@
