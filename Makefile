PYTHON ?= python3
VENV ?= .venv
# A jax version to use in place of the locked one, as in `make test JAX=0.11.2`.
JAX =
# A Python that is already set up, for test-cuda, test-gpu and llama. Nothing is installed into it.
GPU_PYTHON ?=

# Another jax, and each accelerator's libraries, get an environment of their own.
MAIN = $(VENV)$(if $(JAX),-jax$(JAX))
GPU = $(MAIN)-gpu
TPU = $(MAIN)-tpu
LOCK = $(if $(JAX),$(MAIN)/)constraints.txt

# Other people's libraries have an environment and a lock of their own, so that their pins hold nothing else back.
THIRD_PARTY = $(VENV)-third-party
THIRD_PARTY_LOCK = tests/third_party/constraints.txt

PYTEST = -m pytest -q -n 2 --dist worksteal
# Off the lock, a library may lag behind jax.
OFF_LOCK = --skip-unimportable -rsfE --no-fold-skipped

GPU_READY = $(if $(GPU_PYTHON),,$(GPU)/.has-test-gpu)
RUN_GPU = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(GPU)/bin/python)

# libtpu asks a cloud metadata service about its machine, so it runs in a namespace with no network.
NO_NETWORK = unshare $(if $(filter 0,$(shell id -u)),-n,-rn)
COMPILE_ONLY_TPU = TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \
	TPU_LOG_DIR=disabled JAX_PLATFORMS=cpu

RESOLVE = $(VENV)-lock/bin/uv pip compile --quiet --universal --no-annotate --custom-compile-command "make lock" \
	pyproject.toml .ci/lock.in

.PHONY: demo llama test test-all test-next test-latest test-third-party fuzz test-cuda test-gpu install-tpu test-tpu \
	test-notebook test-wheel docs lint lock
.NOTPARALLEL:

demo: $(MAIN)/.has-demo
	$(MAIN)/bin/python examples/train_gpt.py $(ARGS)

llama: $(GPU_READY)
	$(RUN_GPU) examples/plan_llama.py $(ARGS)

test: $(MAIN)/.has-test
	$(MAIN)/bin/python $(PYTEST) -m "not slow" $(if $(JAX),$(OFF_LOCK)) $(ARGS)

test-all: $(MAIN)/.has-test
	$(MAIN)/bin/python $(PYTEST) $(if $(JAX),$(OFF_LOCK)) $(ARGS)

# JAX's coming defaults.
test-next: export JAX_REMAT3 = 1
test-next: export JAX_CUSTOM_JVP3 = 1
test-next: export JAX_CUSTOM_VJP3 = 1
test-next: test-all

test-latest:
	$(call create,$(VENV)-latest)
	$(VENV)-latest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test]"
	$(VENV)-latest/bin/python -c "import jax; print('jax', jax.__version__)"
	$(VENV)-latest/bin/python $(PYTEST) $(OFF_LOCK) $(ARGS)

test-third-party: $(THIRD_PARTY)/.has-lock
	HF_HUB_OFFLINE=1 $(THIRD_PARTY)/bin/python $(PYTEST) tests/third_party $(ARGS)

# Random programs against the plain function, as in `make fuzz ARGS="--start 500 --count 100"`.
fuzz: $(MAIN)/.has-test
	$(MAIN)/bin/python -m tests.fuzz --jobs 2 $(ARGS)

test-cuda: $(GPU_READY)
	$(RUN_GPU) -m pytest -q -rsfE tests/cuda $(ARGS)

test-gpu: $(GPU_READY)
	$(RUN_GPU) -m pytest -q -rsfE tests/gpu $(ARGS)

install-tpu: $(TPU)/.has-test-tpu

test-tpu: install-tpu
	$(NO_NETWORK) env $(COMPILE_ONLY_TPU) $(TPU)/bin/python -m pytest -q tests/tpu $(ARGS)

test-notebook: $(MAIN)/.has-notebook
	PATH="$(abspath $(MAIN))/bin:$$PATH" jupyter execute --timeout 600 examples/tour.ipynb

test-wheel: $(LOCK)
	.ci/check-wheel $(PYTHON) $(LOCK)

# Writes the site to build/site, and fails on any broken link.
docs: $(MAIN)/.has-docs
	$(MAIN)/bin/mkdocs build --strict $(ARGS)

lint: $(MAIN)/.has-test $(MAIN)/.has-lint
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy
	$(MAIN)/bin/lint-imports

# Keeps the versions that are already locked. ARGS=--upgrade moves them all.
lock:
	$(call create,$(VENV)-lock)
	$(VENV)-lock/bin/python -m pip install --quiet --upgrade uv
	$(RESOLVE) --python-version 3.11 --output-file constraints.txt \
		$(addprefix --extra ,demo docs finetune lint notebook plot test test-gpu) $(ARGS)
	$(RESOLVE) --python-version 3.12 --output-file $(THIRD_PARTY_LOCK) tests/third_party/requirements.in $(ARGS)

create = test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)

$(MAIN)/constraints.txt: constraints.txt
	mkdir -p $(@D)
	sed -E 's/^(jax|jaxlib|jax-cuda13-[a-z]+)==[^ ]+/\1==$(JAX)/' $< >$@

# One stamp per extra in pyproject.toml. An isolated build would take its backend from outside the lock.
$(addprefix $(MAIN)/.has-,demo docs lint notebook test) $(GPU)/.has-test-gpu $(TPU)/.has-test-tpu: pyproject.toml $(LOCK)
	$(call create,$(@D))
	$(@D)/bin/python -m pip install --quiet --constraint $(LOCK) editables hatchling
	$(@D)/bin/python -m pip install --quiet --constraint $(LOCK) --no-build-isolation --editable ".[$(@F:.has-%=%)]"
	touch $@

$(THIRD_PARTY)/.has-lock: pyproject.toml $(THIRD_PARTY_LOCK)
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 12) and 'Set PYTHON= to Python 3.12 or later.')"
	$(call create,$(@D))
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps --requirement $(THIRD_PARTY_LOCK)
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
