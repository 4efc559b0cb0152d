# Every target sets up what it needs, in .venv and build/.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --constraint .ci/constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Each set of flags gets its own build folder, so that a change of flags always takes effect.
KEY := $(firstword $(shell echo '$(sort $(CMAKE_ARGS))' | cksum))
ENGINE := engine-$(KEY)
export CMAKE_ARGS

# The tests' llama-server shares our objects, which saves minutes. The benchmarks' is built apart,
# with llama.cpp's own defaults. LLAMA_SERVER names another for either.
WITH_SERVER := LLAMA_BUILD_TOOLS=ON LLAMA_BUILD_SERVER=ON LLAMA_BUILD_UI=OFF LLAMA_USE_PREBUILT_UI=OFF
BUILD_FLAGS := --no-build-isolation -C build-dir=build/$(ENGINE) $(addprefix -C cmake.define.,$(WITH_SERVER))
TEST_PEER := $(or $(LLAMA_SERVER),build/$(ENGINE)/bin/llama-server)
BENCH_PEER := $(or $(LLAMA_SERVER),build/llama-server-$(KEY)/bin/llama-server)

CXX_SOURCES := $(wildcard $(addprefix pyllmtp/native/*/*.,cpp cu h) tests/gpu/*.cpp tests/gpu/*.h)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard vendor/*.* vendor/patches/* pyllmtp/native/*.* pyllmtp/native/[a-z]*/*)

.PHONY: demo test test-vulkan test-wheel bench baseline compare lint install large-packages llama-server offline-kit images

demo: install
	$(BIN)/pyllmtp demo

test: install $(TEST_PEER)
	LLAMA_SERVER=$(TEST_PEER) $(BIN)/pytest $(ARGS)

# ggml uses Mesa's software device only when it is named.
test-vulkan: build/subgroup_barriers.so
	$(if $(wildcard /dev/dri /dev/nvidia0),,LD_PRELOAD=$(CURDIR)/$<) \
	GGML_VK_VISIBLE_DEVICES=0 REQUIRE_GPU=1 $(MAKE) test \
		CMAKE_ARGS='$(sort -DGGML_VULKAN=ON $(CMAKE_ARGS))' ARGS='tests/devices $(ARGS)'

# A wheel in a new environment, with the lowest versions that pyproject.toml allows.
test-wheel: install $(TEST_PEER)
	rm -rf build/wheel
	$(BIN)/pip wheel --quiet --no-deps $(BUILD_FLAGS) --wheel-dir build/wheel .
	LLAMA_SERVER=$(abspath $(TEST_PEER)) $(BIN)/python -m tests.lowest_versions build/wheel/*.whl $(ARGS)

bench: install $(BENCH_PEER)
	LLAMA_SERVER=$(BENCH_PEER) $(BIN)/pytest -o python_files='*_bench.py' $(or $(ARGS),tests/benchmarks)

# MODEL is a GGUF of your own. The default is the demo model.
GATE := $(BIN)/pytest tests/benchmarks/gate_bench.py::test_against_the_baseline
baseline: install
	GATE_MODEL='$(MODEL)' $(GATE) --benchmark-json=build/baseline.json

compare: install
	@test -f build/baseline.json || { echo 'There is no baseline. Run `make baseline` first.'; false; }
	GATE_MODEL='$(MODEL)' $(GATE) --benchmark-compare=build/baseline.json

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

# For a GPU machine with no network. docs/internals/development.md says what to run there.
offline-kit: .venv/ready
	$(BIN)/python -m tests.offline.pack

# Builds every back end, as its image, and runs it. It needs root, buildah and debootstrap.
IMAGES := cpu vulkan rocm cuda
BASE := localhost/pyllmtp-base
images: install
	buildah images --quiet $(BASE) || deploy/make-base-image $(BASE)
	for target in $(IMAGES); do \
		buildah build --isolation chroot --format docker --layers --target $$target \
			--build-arg BASE=$(BASE) --build-arg MICROMAMBA=$(BASE) --tag pyllmtp:$$target \
			--build-arg CUDA_ARCHITECTURES=89 --build-arg GPU_TARGETS=gfx1151 . && \
		$(BIN)/pytest tests/deploy/images_check.py -k $$target $(ARGS) || exit; \
	done

build/subgroup_barriers.so: tests/devices/subgroup_barriers.c
	mkdir -p build && $(CC) -shared -fPIC $< -o $@

# What only a few tests need, and which takes a gigabyte. LlamaIndex would compile llama-cpp-python.
large-packages: install
	$(PIP_INSTALL) --quiet langchain-community llama-index-core protobuf sentencepiece torch transformers
	$(PIP_INSTALL) --quiet --no-deps llama-index-llms-llama-cpp

install: .venv/$(ENGINE)
llama-server: $(BENCH_PEER)

.venv/ready: Makefile .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --quiet --upgrade pip scikit-build-core cffi setuptools cmake ninja unidiff
	touch $@

.venv/$(ENGINE): .venv/ready $(BUILD_INPUTS)
	@echo "Compiling llama.cpp. The first time takes about ten minutes on two cores."
	@mkdir -p build && rm -f .venv/engine-*
	@$(PIP_INSTALL) --verbose $(BUILD_FLAGS) --editable ".[dev]" 2>&1 | \
		tee build/install.log | while read -r step _; do \
			[[ $$step != \[*/*\] ]] || printf '\r%s files compiled ' "$$step"; \
		done || { tail -n 60 build/install.log; false; }
	@echo
	touch $@

build/$(ENGINE)/bin/llama-server: vendor/pin.txt | .venv/$(ENGINE)
	$(BIN)/cmake --build build/$(ENGINE) --target llama-server
	touch $@

build/llama-server-%/bin/llama-server: vendor/pin.txt | .venv/ready
	$(BIN)/cmake -S "$$($(BIN)/python vendor/obtain.py)" -B build/llama-server-$* -G Ninja \
		--log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF \
		-DLLAMA_SUBPROCESS=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DGGML_RPC=ON \
		$(addprefix -D,$(WITH_SERVER)) $(CMAKE_ARGS)
	$(BIN)/cmake --build build/llama-server-$* --target llama-server llama-quantize
	touch $@
