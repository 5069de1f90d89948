# Each target installs what it needs into .venv first, except those that run on a GPU.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := PATH="$(abspath $(BIN)):$$PATH" pytest
INSTALLED := .venv/.installed
RUNTIME_PACKAGES := libibverbs1 libnuma1 libcurl4
TEST_PACKAGES := git iproute2 chromium systemd gcc binutils ibverbs-providers
GUEST_PACKAGES := qemu-system-x86 ibverbs-providers libibverbs-dev gcc iproute2 kmod cpio xz-utils

# A GPU machine may have no package index, so its own Python is used. DEVICE=cpu rehearses in .venv.
DEVICE ?= cuda
ifeq ($(DEVICE),cpu)
DEVICE_PYTHON := PATH="$(abspath $(BIN)):$$PATH" python
DEVICE_SETUP := setup
else
DEVICE_PYTHON := $(PYTHON)
DEVICE_SETUP := gpu-check
endif

.PHONY: demo test test-fast test-matrix test-versions test-rdma test-gpu lint bench bench-gpu gpu-kit gpu-check setup test-setup

demo: setup
	@$(BIN)/sgl-disagg up HuggingFaceTB/SmolLM2-135M-Instruct --device cpu \
		--prefill-tp 1 --decode-tp 3 --ask "What is the capital of France?" $(ARGS)

test: lint test-setup
	$(PYTEST) -m "not matrix and not gpu and not rdma and not versions" $(ARGS)

test-fast: test-setup
	$(PYTEST) -m "not e2e and not slow and not matrix and not rdma and not versions" --ignore tests/gpu $(ARGS)

test-matrix: test-setup
	$(PYTEST) -m matrix $(ARGS)

test-versions: setup
	$(PYTEST) tests/versions $(ARGS)

test-rdma: setup
	@scripts/install-system-packages $(GUEST_PACKAGES)
	$(BIN)/python tests/rdma/guest.py $(BIN)/python -m pytest -p no:cacheprovider -m rdma tests/rdma $(ARGS)

test-gpu: $(DEVICE_SETUP)
	TEST_DEVICE=$(DEVICE) $(DEVICE_PYTHON) -m pytest tests/gpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	MYPYPATH=deploy/cpu $(BIN)/mypy -p sgl_disagg_ext -p sgl_disagg_cpu

bench: setup
	$(BIN)/python -m bench.transfer $(ARGS)$(if $(ARGS),,; status=$$?; $(BIN)/python -m bench.nixl && exit $$status)

bench-gpu: $(DEVICE_SETUP)
	$(DEVICE_PYTHON) -m bench.gpu --device $(DEVICE) $(ARGS)$(if $(ARGS),,; status=$$?; $(DEVICE_PYTHON) -m bench.nixl --device $(DEVICE) && exit $$status)

gpu-kit: setup
	$(BIN)/python scripts/gpu-kit/build.py $(ARGS)

gpu-check:
	@$(PYTHON) -m bench.gpu.machine

setup: $(INSTALLED)
	@scripts/install-system-packages $(RUNTIME_PACKAGES)

test-setup: setup
	@scripts/install-system-packages $(TEST_PACKAGES)
	@scripts/install-promtool $(BIN)

$(INSTALLED): pyproject.toml deploy/cpu/pyproject.toml $(wildcard deploy/cpu/requirements*.txt)
	@PYTHON=$(PYTHON) scripts/install-python-packages
	@touch $@
