PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

INTEROP := .venv-interop
PEERS := .venv-peers
LOWEST := .venv-lowest
SEAWEED := .venv-seaweedfs
LMCACHE := .venv-lmcache

# The release that the vllm-* targets use: 0.33 or 0.35.
VLLM ?= 0.33
VLLM_ENV := .venv-vllm-$(VLLM)

.PHONY: demo test test-cuda test-slow test-lowest interop specs machine plants fuzz soak mutate generate docs bench bench-save bench-compare bench-peers bench-stalls test-peers lint format clean

demo: $(READY)
	$(BIN)/kvstate demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# Skips without a GPU.
test-cuda: $(READY)
	$(BIN)/pytest -m cuda tests/cuda tests/benchmarks/test_pool.py --benchmark-enable -s $(ARGS)

# Downloaded models, every family of transformers, and the long fuzzing of the file readers.
test-slow: $(READY)
	$(BIN)/pytest -m slow --ignore tests/benchmarks $(ARGS)

# The tests, on the oldest version of each dependency that pyproject.toml allows, except torch.
test-lowest: $(LOWEST)/.ready
	$(LOWEST)/bin/pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

interop: $(INTEROP)/.ready
	$(INTEROP)/bin/pytest tests/interop $(ARGS)

# ARGS=--long explores more than a million states.
specs: $(READY)
	$(BIN)/python -m specs.explore $(ARGS)

# The Hypothesis state machine for long, on fresh seeds.
machine: $(READY)
	$(BIN)/python -m specs.machine $(ARGS)

plants: $(READY)
	$(BIN)/python -m specs.plants $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m specs.fuzz $(ARGS)

soak: $(READY)
	$(BIN)/python -m specs.soak $(TRACE)

mutate: $(READY)
	$(BIN)/pip install --quiet mutmut==3.10.0
	$(BIN)/python -m specs.mutate $(ARGS)

# The spec and the reference pages, from the code.
generate: $(READY)
	$(BIN)/python -m specs.generate

# The manual, as site/index.html. A broken link or anchor, or a page outside the menu, fails it.
docs: $(READY)
	$(BIN)/mkdocs build

# TRACE names a Mooncake-format trace to use in place of the seeded chats.
bench: $(READY)
	KVSTATE_TRACE="$(TRACE)" $(BIN)/pytest tests/benchmarks -m slow --benchmark-enable -qs $(ARGS)

# The manager's timings, kept in .benchmarks/. A mean that is TOLERANCE slower than the saved one fails.
BASELINE ?= .benchmarks/baseline.json
TOLERANCE ?= 10%
TIME_MANAGER = KVSTATE_TRACE="$(TRACE)" $(BIN)/pytest tests/benchmarks/test_manager.py -m slow -q \
	--benchmark-enable --benchmark-only --benchmark-columns=mean,median,rounds --benchmark-sort=name

bench-save: $(READY)
	mkdir -p "$(dir $(BASELINE))"
	$(TIME_MANAGER) --benchmark-json="$(BASELINE).new" $(ARGS)
	mv "$(BASELINE).new" "$(BASELINE)"

bench-compare: $(READY)
	@test -f "$(BASELINE)" || { echo "there is no $(BASELINE); run make bench-save first" >&2; exit 2; }
	$(TIME_MANAGER) --benchmark-compare="$(BASELINE)" --benchmark-compare-fail=mean:$(TOLERANCE) $(ARGS)

bench-peers: $(PEERS)/.ready
	KVSTATE_TRACE="$(TRACE)" $(PEERS)/bin/python -m tests.benchmarks.compare $(ARGS)

bench-stalls: $(READY)
	$(BIN)/python -m tests.benchmarks.stalls $(ARGS)

# The test kit on vLLM's own manager.
test-peers: $(PEERS)/.ready
	$(PEERS)/bin/pytest tests/peers -s $(ARGS)

.PHONY: test-s3 bench-stores

# A store on S3. SeaweedFS's `weed` comes from the PATH, or else from conda-forge.
test-s3: $(READY)
	command -v weed || test -x $(SEAWEED)/bin/weed || micromamba create -y -p $(CURDIR)/$(SEAWEED) -c conda-forge seaweedfs
	PATH="$$PATH:$(CURDIR)/$(SEAWEED)/bin" $(BIN)/pytest tests/unit/stores/test_servers.py -m slow $(ARGS)

# LMCache is installed without its requirements, which include CUDA. It needs Linux on x86-64.
bench-stores: $(READY)
	test -d $(LMCACHE) || $(BIN)/pip install --quiet --no-compile --no-deps --target $(LMCACHE) --requirement tests/benchmarks/lmcache.txt
	PYTHONPATH=$(LMCACHE) $(BIN)/python -m tests.benchmarks.stores $(ARGS)

.PHONY: vllm-test vllm-test-slow vllm-demo vllm-upstream vllm-bench vllm-hit-rates

# Real vLLM on kvstate, on a CPU. It is installed uncompiled, so Python must keep what it compiles.
vllm-test vllm-test-slow vllm-demo: export PYTHONDONTWRITEBYTECODE :=

vllm-test: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/pytest tests/vllm $(ARGS)

vllm-test-slow: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/pytest tests/vllm -m slow $(ARGS)

vllm-demo: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/python -m tests.vllm.demo

# vLLM's own scheduler tests, fetched into its environment.
vllm-upstream: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/python -m tests.vllm.upstream

vllm-bench: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/python -m tests.vllm.cost

# TRACE names a trace in Mooncake's format.
vllm-hit-rates: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/python -m tests.vllm.hit_rates $(TRACE) $(ARGS)

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf .venv* build dist site *.egg-info

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvstate needs Python 3.11 or later: run make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(LOWEST)/.ready: pyproject.toml constraints.txt tests/lowest_versions.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/lowest_versions.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/lowest.txt --editable '.[dev]'
	touch $@

# Dynamo's runtime caps pydantic, so it gets an environment of its own, without torch.
$(INTEROP)/.ready: pyproject.toml tests/interop/requirements.txt
	$(PYTHON) -m venv $(INTEROP)
	$(INTEROP)/bin/pip install --quiet --no-compile --requirement tests/interop/requirements.txt
	$(INTEROP)/bin/pip install --quiet --no-deps --editable .
	touch $@

# The peers need Linux on x86-64 and Python 3.11.
$(PEERS)/.ready: pyproject.toml tests/benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt torch
	$(PEERS)/bin/pip install --quiet --no-compile --no-deps --requirement tests/benchmarks/peers.txt
	$(PEERS)/bin/pip install --quiet --no-deps --editable .
	touch $@

# vLLM needs Linux, and an older transformers than the `transformers` extra allows.
$(VLLM_ENV)/.ready: pyproject.toml constraints.txt tests/vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_ENV)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[zmq,testing]' pytest-benchmark
	$(VLLM_ENV)/bin/pip install --quiet --no-compile --no-deps --requirement tests/vllm/requirements.txt vllm==$(VLLM).0 --editable tests/vllm/cpu_platform
	touch $@
