# Each target does its own set-up, in a virtual environment inside the checkout.
PYTHON ?= python3
TORCH ?= 2.16.0
VENV ?= .venv
WORKERS ?= 2
BIN := $(abspath $(VENV))/bin
# Passive waiting keeps one worker's idle threads from spinning on the other's core.
PYTEST = OMP_WAIT_POLICY=passive "$(BIN)/pytest" -n $(WORKERS) --dist worksteal
# mypy and import-linter read files, not the editable install's mapping, so they get the directories as installed.
TREE := build/tree
# Compiling all of torch to bytecode takes over a minute, so only what is imported is compiled, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check test-torch lint pytest bench docs-performance system-packages

demo: $(VENV)/.installed
	"$(BIN)/uopc" demo

# System packages install in parallel with Python's. Lint then runs in parallel with pytest, so that no core is idle.
test:
	$(MAKE) -j 2 $(VENV)/.installed-libraries system-packages
	$(MAKE) -j 2 lint pytest

# For use between commits: lint, types and the tests marked `quick`.
check: lint system-packages
	$(PYTEST) -m quick $(ARGS)

# The tests on another release of PyTorch: make test-torch TORCH=2.15.0
test-torch:
	$(MAKE) pytest VENV=.venv-torch-$(TORCH)

# make bench ARGS="kernels --json kernels.json"
bench: $(VENV)/.installed-bench
	"$(BIN)/python" -m benchmarks $(ARGS)

# Measures this commit, and writes docs/performance.md with its charts. ARGS=--from-json only renders.
docs-performance: $(VENV)/.installed-bench
	"$(BIN)/python" -m benchmarks.document $(ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	rm -rf $(TREE)/uopc && mkdir -p $(TREE)
	cp -Rp torch_backend $(TREE)/uopc && cp -Rp lowering codegen $(TREE)/uopc
	cd $(TREE) && "$(BIN)/mypy" --config-file ../../pyproject.toml -p uopc
	cd $(TREE) && "$(BIN)/lint-imports" --no-logo ../../pyproject.toml

pytest: $(VENV)/.installed-libraries system-packages
	$(PYTEST) $(ARGS)

# For the tests of gcc's output, of NEON code and of the report's page.
system-packages:
	@if ! { command -v gcc && command -v qemu-aarch64 && command -v chromium && ls /usr/aarch64-linux-gnu/lib/libc.so.6; } >/dev/null; then \
	    sudo=$$([ "$$(id -u)" = 0 ] || echo "sudo -n"); \
	    { $$sudo apt-get update -qq && $$sudo apt-get install -y -qq --no-install-recommends gcc qemu-user libc6-arm64-cross chromium; } \
	        || echo "Could not install gcc, qemu-user, libc6-arm64-cross and chromium, which some tests need."; \
	fi

# PyTorch goes in first, or pip would choose the newest release.
$(VENV)/.installed: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install -q --no-compile torch==$(TORCH)
	"$(BIN)/python" -m pip install -q --no-compile -e .
	touch $@

# Two pip processes must not write to one environment at the same time.
$(VENV)/.installed-libraries: $(VENV)/.installed-dev

$(VENV)/.installed-%: $(VENV)/.installed
	"$(BIN)/python" -m pip install -q --no-compile torch==$(TORCH) -e ".[$*]"
	touch $@
