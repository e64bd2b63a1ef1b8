# Each target first sets up what it needs in $(VENV). CONTRIBUTING.md describes them.
PYTHON ?= python3
VENV ?= .venv
TORCH_LM_CUDA ?= AUTO
# Extra arguments for pytest, or for the benchmark.
ARGS ?=

BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: help demo test-quick test lint docs test-kernels test-emulated test-gpu bench release-check install clean
.PHONY: wheels test-windows
.NOTPARALLEL:

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

# Set-up. A stamp file stands for each finished step.

PIP := $(BIN)/python -m pip install --constraint constraints.txt
# A failed build must not pass for an install with no compiler.
INSTALL := TORCH_LM_REQUIRE_NATIVE=1 TORCH_LM_CUDA=$(TORCH_LM_CUDA) \
	$(PIP) --no-build-isolation --config-settings build-dir=build/module-$(TORCH_LM_CUDA) --editable
TOOLS := $(VENV)/tools.stamp
# An editable install remembers where each module is, so a different list of modules needs a new one.
MODULES := $(firstword $(shell find torch_lm_cli torch_lm_utils -name '*.py' | sort | cksum))
PACKAGE := $(VENV)/package-$(TORCH_LM_CUDA)-$(MODULES).stamp
EXTRAS := $(VENV)/extras.stamp
QUICK := $(VENV)/quick.stamp
MKDOCS := $(VENV)/mkdocs.stamp
PEER := $(VENV)/peer.stamp
MLX := $(VENV)/mlx.stamp
TRL := $(VENV)/trl.stamp
AGENTS := build/agents/agents.stamp
LITERT_TORCH := build/litert-torch/litert-torch.stamp

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to Python 3.11 or newer.")'
	$(PYTHON) -m venv $(VENV)

$(TOOLS): constraints.txt | $(BIN)/pip
	$(PIP) cmake nanobind ninja scikit-build-core
	@touch $@

$(PACKAGE): $(TOOLS) pyproject.toml torch_lm_utils/version.py CMakeLists.txt $(shell find csrc)
	@rm -f $(VENV)/package-*.stamp
	$(INSTALL) .
	@touch $@

$(EXTRAS): pyproject.toml constraints.txt | $(PACKAGE)
	$(INSTALL) '.[dev]'
	@touch $@

# transformers and PEFT are the oracles of most tests.
$(QUICK): constraints.txt | $(PACKAGE)
	$(PIP) hypothesis peft pytest pytest-xdist transformers
	@touch $@

# mkdocstrings reads the source without importing it, and formats signatures with ruff.
$(MKDOCS): constraints.txt | $(BIN)/pip
	$(PIP) mkdocs mkdocs-material mkdocstrings-python ruff
	@touch $@

# A ready-made or cached build of llama.cpp may be for an older processor, and no fair peer. Its converter
# imports sentencepiece.
$(PEER): constraints.txt | $(BIN)/pip
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(PIP) --no-cache-dir --no-binary llama-cpp-python llama-cpp-python
	$(PIP) sentencepiece
	@touch $@

$(MLX): constraints.txt | $(EXTRAS)
	$(PIP) 'mlx[cpu]' mlx-lm
	@touch $@

$(TRL): constraints.txt | $(EXTRAS)
	$(PIP) trl
	@touch $@

# These have environments of their own. The agent libraries are only the server's clients, and bring their own
# version of openai. Google's converter is only a benchmark's peer.
$(AGENTS): tests/release/agents.txt
$(LITERT_TORCH): benchmarks/litert_torch.txt
$(AGENTS) $(LITERT_TORCH):
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --requirement $<
	@touch $@

# For a machine with no CUDA toolkit. nvcc looks for its libraries in lib64, where the wheels put none.
build/nvcc/bin/nvcc: | $(BIN)/pip
	$(PIP) --upgrade --target build/nvcc-wheels 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
	ln -sfn lib build/nvcc-wheels/nvidia/cu13/lib64
	ln -sfn nvcc-wheels/nvidia/cu13 build/nvcc

install: $(PACKAGE) $(EXTRAS) ## set up .venv with every extra

clean: ## remove what was built
	rm -rf build dist $(VENV)/*.stamp

# Python

demo: $(PACKAGE) ## chat with SmolLM2-135M-Instruct
	$(BIN)/torch-lm chat HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"

# Each file stays in one worker, with its fixtures. Idle threads must sleep, or the workers would starve each other.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile

test-quick: $(PACKAGE) $(QUICK) ## run a sample of the tests, with no extras and no models: a minute or two
	HF_HUB_OFFLINE=1 $(PYTEST) -p support.quick -m 'not release and not hub' $(ARGS)

test: install ## run the Python tests, three notebooks and the manual's examples
	$(PYTEST) $(ARGS)

lint: install ## run ruff, mypy and clang-format
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select unspecified-encoding .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --follow-imports skip --cache-dir /dev/null torch_lm_utils/storage/system/windows.py
	@$(BIN)/clang-format --dry-run --Werror $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

docs: $(MKDOCS) ## build the manual into build/site, and fail on a broken link
	$(BIN)/mkdocs build

# Without torch's caching allocator the sanitizer sees each tensor's bounds, but a graph capture cannot allocate.
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu: ## run the tests and the benchmark that need a GPU
	$(MAKE) install TORCH_LM_CUDA=ON
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")'
	$(BIN)/python -m pytest -m 'cuda and not hub'
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(BIN)/python -m pytest -m 'cuda and not captures' tests/ops
	compute-sanitizer --error-exitcode 1 $(BIN)/python -m pytest -m 'cuda and captures' tests/ops
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: install $(PEER) $(LITERT_TORCH) ## compare speed with llama.cpp: hours
	$(BIN)/python -m benchmarks.speed $(ARGS)

release-check: install $(PEER) $(MLX) $(TRL) $(AGENTS) test-emulated ## run the slow checks
	$(call kernel-test,thread,-DSANITIZE=thread)
	$(call kernel-test,clang,-DCMAKE_CXX_COMPILER=clang++)
	$(PYTEST) -m release $(ARGS)

# The C++ kernels alone

# $(call kernel-test,NAME,CMAKE OPTIONS)
define kernel-test
$(BIN)/cmake -S tests/kernels -B build/kernels-$(1) -G Ninja $(2)
$(BIN)/cmake --build build/kernels-$(1)
$(BIN)/ctest --test-dir build/kernels-$(1) --output-on-failure
endef

OTHER_ARCHITECTURE := $(if $(filter x86_64,$(shell uname -m)),aarch64,x86_64)

test-kernels: $(TOOLS) ## run the C++ kernels' tests, with sanitizers
	$(call kernel-test,address,-DSANITIZE=address)

test-emulated: $(TOOLS) ## run the C++ kernels' tests for other processors
	$(call kernel-test,$(OTHER_ARCHITECTURE),-DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=$(OTHER_ARCHITECTURE) -DCMAKE_CXX_COMPILER=$(OTHER_ARCHITECTURE)-linux-gnu-g++)
	$(call kernel-test,simde,-DEMULATE_AVX512=ON)

# Wheels, all compiled on x86-64 Linux. micromamba fetches the compilers and each platform's Python.

# conda-forge's names. There is also osx-arm64, which builds but has never run.
PLATFORMS ?= linux-64 linux-aarch64 win-64
# The wheel for 3.12 has the stable ABI, so it also serves every later Python.
PYTHONS ?= 3.11 3.12

CONDA := micromamba create --yes --quiet --channel conda-forge --prefix
WHEEL_TOOLS := $(VENV)/wheel-tools.stamp
COMPILERS := build/compilers/conda-meta
WINE := build/wine/wine.stamp

$(WHEEL_TOOLS): $(TOOLS)
	$(PIP) abi3audit auditwheel patchelf uv ziglang
	@touch $@

$(COMPILERS):
	$(CONDA) $(abspath $(@D)) ccache gxx_impl_linux-64=12 sysroot_linux-64=2.28 \
		gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28

# The stem is a platform and a version, as in win-64-3.12.
version = $(lastword $(subst -, ,$*))
platform = $(*:-$(version)=)
.PRECIOUS: build/pythons/%/conda-meta build/pythons/linux-64-%/tools.stamp

build/pythons/%/conda-meta:
	$(CONDA) $(abspath $(@D)) --platform $(platform) python=$(version) pip

build/pythons/linux-64-%/tools.stamp: | build/pythons/linux-64-%/conda-meta
	$(@D)/bin/python -m pip install nanobind scikit-build-core
	@touch $@

.SECONDEXPANSION:
wheel-%: $(WHEEL_TOOLS) | $(COMPILERS) build/pythons/%/conda-meta build/pythons/linux-64-$$(version)/tools.stamp
	scripts/wheel.sh $(platform) $(version) dist

wheels: $(foreach name,$(PLATFORMS),$(PYTHONS:%=wheel-$(name)-%)) ## build and audit the wheels for Linux and Windows, into dist/

# pip would read the packages' conditions for Linux.
WINDOWS_PIP := $(BIN)/uv pip install --python $(BIN)/python --python-platform windows --python-version 3.12 \
	--target build/wine/python/Lib/site-packages --constraint constraints.txt
# With no working folder on its path, it imports the wheel and not the checkout.
WINDOWS_PYTHON := PYTHONSAFEPATH=1 scripts/wine build/wine/python/python.exe

$(WINE): scripts/wine-setup.sh | $(WHEEL_TOOLS)
	$<
	@touch $@

test-windows: $(WINE) wheel-win-64-3.12 ## run the quick tests and a chat with the Windows wheel, under Wine
	$(WINDOWS_PIP) --reinstall-package torch_lm_utils "$$(ls build/wheels/win-64-3.12/unaudited/*.whl)[gguf,serve]" \
		hypothesis jsonschema openai peft pytest transformers
	HF_HUB_OFFLINE=1 $(WINDOWS_PYTHON) -m pytest -p support.quick -m 'not release and not hub and not posix' \
		--ignore tests/release $(ARGS)
	$(WINDOWS_PYTHON) -m torch_lm_cli chat HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" \
		--backend native --quantize int8 --temperature 0 > build/wine/chat.txt
	grep Paris build/wine/chat.txt
