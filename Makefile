# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Each set of flags gets its own build folder, so that a change of flags always takes effect.
PEER_ARGS ?= $(CMAKE_ARGS)
key = $(firstword $(shell echo '$(1)' | cksum))
ENGINE := engine-$(call key,$(CMAKE_ARGS))
PEER := build/llama-server-$(call key,$(PEER_ARGS))
LLAMA_SERVER ?= $(PEER)/bin/llama-server
export CMAKE_ARGS LLAMA_SERVER

CXX_SOURCES := $(wildcard pyllmtp/native/*.cpp pyllmtp/native/*.h pyllmtp/native/kernels/*)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard vendor/*.* pyllmtp/native/*.*) $(CXX_SOURCES)

.PHONY: demo test test-vulkan bench baseline compare lint install llama-server

demo: install
	$(BIN)/pyllmtp demo

test: install llama-server
	$(BIN)/pytest $(ARGS)

# ggml uses Mesa's software device only when it is named.
test-vulkan:
	GGML_VK_VISIBLE_DEVICES=0 REQUIRE_GPU=1 $(MAKE) test \
		CMAKE_ARGS='$(sort -DGGML_VULKAN=ON $(CMAKE_ARGS))' ARGS='tests/devices $(ARGS)'

bench: install llama-server
	$(BIN)/pytest -o python_files='*_race.py' $(or $(ARGS),tests/benchmarks)

# MODEL is a GGUF of your own. The default is the demo model.
GATE := $(BIN)/pytest tests/benchmarks/gate_race.py::test_against_the_baseline
baseline: install
	GATE_MODEL='$(MODEL)' $(GATE) --benchmark-json=build/baseline.json

compare: install
	GATE_MODEL='$(MODEL)' GATE_BASELINE=build/baseline.json $(GATE)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

install: .venv/$(ENGINE)
llama-server: $(LLAMA_SERVER)

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core cffi setuptools cmake ninja
	touch $@

.venv/$(ENGINE): .venv/ready $(BUILD_INPUTS)
	@echo "Compiling llama.cpp. The first time takes about six minutes on two cores."
	rm -f .venv/engine-*
	$(BIN)/pip install --quiet --no-build-isolation -C build-dir=build/$(ENGINE) --editable ".[dev]"
	touch $@

# The peer of the parity tests and the races: the same pin, with llama.cpp's own defaults.
$(PEER)/bin/llama-server: vendor/pin.txt | .venv/ready
	$(BIN)/cmake -S "$$($(BIN)/python vendor/obtain.py)" -B $(PEER) -G Ninja --log-level=WARNING \
		-DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF \
		-DLLAMA_SUBPROCESS=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
		-DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DGGML_RPC=ON $(PEER_ARGS)
	$(BIN)/cmake --build $(PEER) --target llama-server
	touch $@
