# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

LLAMA_SERVER ?= build/llama-server/bin/llama-server
export LLAMA_SERVER
CXX_SOURCES := $(wildcard pyllmtp/native/*.cpp pyllmtp/native/*.h pyllmtp/native/kernels/*)
NATIVE_SOURCES := $(CXX_SOURCES) $(wildcard pyllmtp/native/*.*) $(wildcard vendor/*.*)

.PHONY: demo test lint bench install llama-server

demo: install
	$(BIN)/pyllmtp demo

test: install llama-server
	$(BIN)/pytest $(ARGS)

bench: install llama-server
	$(BIN)/pytest tests/benchmarks/*_race.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

install: $(VENV)/installed
llama-server: $(LLAMA_SERVER)

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core cffi setuptools cmake ninja
	touch $@

$(VENV)/installed: $(VENV)/ready pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)
	@echo "Compiling llama.cpp. The first time takes about six minutes on two cores."
	$(BIN)/pip install --quiet --no-build-isolation -C build-dir=build/engine --editable ".[dev]"
	touch $@

# The peer of the parity tests and the benchmarks: the same pin, with its own default settings.
build/llama-server/bin/llama-server: vendor/pin.txt | $(VENV)/ready
	$(BIN)/cmake -S "$$($(BIN)/python vendor/obtain.py)" -B build/llama-server -G Ninja --log-level=WARNING \
		-DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF \
		-DLLAMA_SUBPROCESS=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
		-DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF $(CMAKE_ARGS)
	$(BIN)/cmake --build build/llama-server --target llama-server
	touch $@
