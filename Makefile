# Each target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := PATH="$(abspath $(BIN)):$$PATH" pytest
INSTALLED := .venv/.installed
RUNTIME_PACKAGES := libibverbs1 libnuma1 libcurl4
TEST_PACKAGES := git iproute2 chromium systemd

.PHONY: demo test test-fast test-matrix lint bench setup test-setup

demo: setup
	@$(BIN)/sgl-disagg up HuggingFaceTB/SmolLM2-135M-Instruct --device cpu \
		--prefill-tp 1 --decode-tp 3 --ask "What is the capital of France?" $(ARGS)

test: lint test-setup
	$(PYTEST) -m "not matrix" $(ARGS)

test-fast: test-setup
	$(PYTEST) -m "not e2e and not slow and not matrix" $(ARGS)

test-matrix: test-setup
	$(PYTEST) -m matrix $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=deploy/cpu $(BIN)/mypy -p sgl_disagg_ext -p sgl_disagg_cpu

bench: setup
	$(BIN)/python -m bench.transfer $(ARGS)

setup: $(INSTALLED)
	@scripts/install-system-packages $(RUNTIME_PACKAGES)

test-setup: setup
	@scripts/install-system-packages $(TEST_PACKAGES)
	@scripts/install-promtool $(BIN)

$(INSTALLED): pyproject.toml deploy/cpu/pyproject.toml $(wildcard deploy/cpu/requirements*.txt)
	@PYTHON=$(PYTHON) scripts/install-python-packages
	@touch $@
