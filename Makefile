# PYTHON picks the interpreter for .venv. CMAKE_ARGS goes to the first configuration of each preset.
PYTHON ?= python3
JOBS ?= $(shell nproc)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
SETUP := PYTHON=$(PYTHON) scripts/setup.sh
PYTEST := python -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo s3-server test test-all test-oldest test-nfs test-sanitizers fuzz bench docs lint format dist clean
.PHONY: build-sanitizers build-tsan build-fuzz

setup:
	@$(SETUP) build
	@test -f build/release/configured || { \
	  cmake --preset release -DWAYPOST_PYTHON=ON -DWAYPOST_TESTS=OFF \
	    -DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python $(CMAKE_ARGS) && touch build/release/configured; }
	@cmake --build --preset release -j $(JOBS) --target _core waypost_cli

demo: setup
	@$(SETUP) demo
	python examples/demo.py

# Without it, the S3 tests skip.
s3-server:
	@$(SETUP) build
	@command -v weed > /dev/null || { \
	  command -v micromamba > /dev/null || { echo "Install micromamba, or put SeaweedFS's weed on PATH." >&2; exit 1; }; \
	  micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --override-channels --channel conda-forge seaweedfs && \
	  ln -sf ../seaweedfs/bin/weed .venv/bin/weed; }

test: setup
	@$(SETUP) test
	@cmake --preset release -DWAYPOST_TESTS=ON > /dev/null
	cmake --build --preset release -j $(JOBS)
	ctest --preset release -j $(JOBS) --progress
	$(PYTEST) -m "not lengthy"

test-all: test
	$(PYTEST) -m lengthy

# Not in CI, since it installs a second torch. The core is built for .venv's Python, so this environment has the same.
test-oldest: setup
	@PYTHON=$(CURDIR)/.venv/bin/python scripts/setup.sh --oldest test
	PATH="$(CURDIR)/build/oldest/bin:$$PATH" $(PYTEST) $(PYTEST_ARGS)

# Not in CI, since under emulation it takes minutes.
test-nfs: setup
	@$(SETUP) nfs
	tests/nfs/run.sh $(PYTEST_ARGS)

# The fuzz group brings clang, which the tsan preset uses too, since it compiles faster.
build-sanitizers build-tsan build-fuzz: build-%:
	@$(SETUP) build test fuzz
	cmake --preset $* -DWAYPOST_CLI=OFF $(CMAKE_ARGS) && cmake --build --preset $* -j $(JOBS)

test-sanitizers: build-sanitizers build-tsan
	ctest --preset sanitizers -j $(JOBS) --progress $(CTEST_ARGS)
	ctest --preset tsan -j $(JOBS) --progress $(CTEST_ARGS)

fuzz: setup build-fuzz
	scripts/fuzz.sh $(SECONDS)

bench: setup
	@$(SETUP) bench
	python benchmarks/bench.py $(BENCH_ARGS)

docs:
	@$(SETUP) docs
	NO_MKDOCS_2_WARNING=1 mkdocs build

lint: setup
	@$(SETUP) test lint
	@cmake --preset release -DWAYPOST_TESTS=ON > /dev/null
	JOBS=$(JOBS) scripts/lint.sh

format:
	@$(SETUP) build lint
	scripts/lint.sh --fix

# WHEELS picks among 3.10, 3.11 and 3.12. The last serves every later Python too.
dist:
	@$(SETUP) build
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/dist.sh $(WHEELS)

clean:
	rm -rf build dist .venv python/waypost/_core.*.so
