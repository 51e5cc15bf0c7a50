PYTHON ?= python3
VENV ?= .venv

# libtpu asks a cloud metadata service about its machine, so it runs in a namespace with no network.
NO_NETWORK = unshare $(if $(filter 0,$(shell id -u)),-n,-rn)
COMPILE_ONLY_TPU = TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \
	TPU_LOG_DIR=disabled JAX_PLATFORMS=cpu

.PHONY: demo test test-tpu test-gpu test-notebook test-wheel lint

demo: $(VENV)/.has-demo
	$(VENV)/bin/python examples/train_gpt.py $(ARGS)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# The accelerators' libraries each get an environment of their own.
test-tpu:
	$(MAKE) VENV=$(VENV)-tpu $(VENV)-tpu/.has-test-tpu
	$(NO_NETWORK) env $(COMPILE_ONLY_TPU) $(VENV)-tpu/bin/python -m pytest -q tests/tpu $(ARGS)

test-gpu:
	$(MAKE) VENV=$(VENV)-gpu $(VENV)-gpu/.has-test-gpu
	$(VENV)-gpu/bin/python -m pytest -q -rs -m gpu tests/test_gpu.py $(ARGS)

test-notebook: $(VENV)/.has-notebook
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter execute --timeout 600 examples/tour.ipynb

test-wheel:
	.ci/check-wheel $(PYTHON) $(PINS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
