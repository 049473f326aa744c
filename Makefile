PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# KerasHub needs an older Keras.
HUB := $(VENV)-hub
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-all test-hub test-gpu lint docs benchmarks benchmarks-hub

# oneDNN announces itself at any log level. Without it, a fit repeats only if steps run in order.
demo: $(VENV)/.demo
	TF_CPP_MIN_LOG_LEVEL=3 TF_ENABLE_ONEDNN_OPTS=0 TF_NUM_INTEROP_THREADS=1 \
		$(BIN)/python examples/flights.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

# XLA never frees its code, and tests of one kind share it. So each part has one process of its own.
# The longest come first.
APART := $(addprefix tests/,distribute service fit export project online online/test_decisions.py \
	online/test_bounds.py estimator tables releases test_context.py)
test-all: $(VENV)/.dev
	printf '%s\n' tests $(APART) | xargs -P 2 -I PART \
		$(BIN)/python -m pytest --quiet -m "$(MARKS)" PART $(APART:%=--ignore=%)

test-hub: $(HUB)/.installed
	$(HUB)/bin/python -m pytest -n 2 --dist worksteal tests/hub

# The one-device equality tests, on the GPUs that TensorFlow sees.
test-gpu: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet "tensorflow[and-cuda]"
	KERAS_EUM_DEVICES=GPU $(BIN)/python -m pytest tests/distribute/test_replicas.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/site

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

benchmarks-hub: $(HUB)/.installed
	$(HUB)/bin/python -m benchmarks pretrained fine_tuning $(ARGS)

$(HUB)/.installed: pyproject.toml
	$(PYTHON) -m venv $(HUB)
	$(HUB)/bin/python -m pip install --quiet --editable ".[hub,demo,serving,test]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.docs $(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
