# make demo, make test and make lint each set up what they need, in .venv and build.
# To use an existing Python and install nothing: make test PYTHON=python3
# Only the GPUs present are compiled for, unless you say: make test ARCHITECTURES=all

ARCHITECTURES ?= native
BUILD ?= build
PYTEST_FLAGS ?= -n auto --maxprocesses 6
EMULATED_FLAGS ?= --sample 0
FUZZ_SECONDS ?= 120
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

MAKEFLAGS += --no-print-directory

ifndef PYTHON
PYTHON := $(CURDIR)/.venv/bin/python
export PATH := $(CURDIR)/.venv/bin:$(PATH)
needs = .venv/has-$(1)
endif

LIBRARY := $(abspath $(BUILD))/liboneflash.$(if $(filter Darwin,$(shell uname)),dylib,so)
RUN = PYTHONPATH="$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}" ONEFLASH_LIBRARY="$(LIBRARY)" "$(PYTHON)"
CONFIGURE := cmake -S . -B $(BUILD) --log-level=WARNING "-DONEFLASH_CUDA_ARCHITECTURES=$(ARCHITECTURES)"
COMPILE := cmake --build $(BUILD) --parallel $(JOBS)

.PHONY: demo test test-emulated test-models lint sanitize sanitize-address sanitize-thread fuzz library refit wheels
.PHONY: fatbins release reproduce test-foreign compat clean

demo: library $(if $(shell command -v nvidia-smi),$(call needs,bench))
	$(RUN) examples/demo.py

library: $(call needs,build)
	$(CONFIGURE)
	$(COMPILE) --target oneflash

test: $(call needs,test) library
	@if $(CONFIGURE) -DONEFLASH_BUILD_TESTS=ON; then \
	  $(COMPILE) && ctest --test-dir $(BUILD) --output-on-failure; \
	else \
	  echo "Leaving out the C++ tests: they need GoogleTest (Debian: libgtest-dev)."; \
	  $(CONFIGURE) -DONEFLASH_BUILD_TESTS=OFF && test -z "$$CI"; \
	fi
	$(RUN) -m pytest $(PYTEST_FLAGS)
	$(if $(filter Linux,$(shell uname)),$(MAKE) test-emulated)

# "onefa" against eager attention, on every model type in transformers or on those in MODELS.
test-models: $(call needs,test) library
	$(RUN) tests/dropin/model_survey.py $(MODELS)

# The GPU kernels on the CPU: see docs/emulator.md.
test-emulated: LIBRARY = $(abspath $(BUILD))/tests/emulator/liboneflash_emulated.so
test-emulated: $(call needs,test) $(call needs,build)
	$(CONFIGURE) -DONEFLASH_BUILD_EMULATOR=ON
	$(COMPILE) --target emulator
	$(RUN) -m pytest $(PYTEST_FLAGS) $(EMULATED_FLAGS)

lint: $(call needs,test) $(call needs,lint) $(call needs,build)
	"$(PYTHON)" -m ruff format --check
	"$(PYTHON)" -m ruff check
	"$(PYTHON)" -m mypy
	git ls-files '*.h' '*.c' '*.cpp' '*.cuh' '*.cu' ':!tests/abi' | xargs clang-format --dry-run --Werror
	$(CONFIGURE)
	JOBS=$(JOBS) "$(PYTHON)" .ci/tidy.py $(BUILD)

# Builds target $(2) with clang and one set of sanitizers, $(1), in a folder of that set's own.
address_options := "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all" \
  -DONEFLASH_BUILD_FUZZER=ON
thread_options := -DCMAKE_CXX_FLAGS=-fsanitize=thread
sanitized = CC=clang CXX=clang++ cmake -S . -B $(BUILD)-$(1) --log-level=WARNING $($(1)_options) \
  "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -g1" -DONEFLASH_CUDA_ARCHITECTURES=none -DONEFLASH_BUILD_TESTS=ON \
  && cmake --build $(BUILD)-$(1) --parallel $(JOBS) --target $(2)

sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: $(call needs,build)
	$(call sanitized,$*,oneflash_tests)
	$(BUILD)-$*/tests/cpp/oneflash_tests --gtest_brief=1

fuzz: $(call needs,build)
	$(call sanitized,address,oneflash_fuzz)
	cd $(BUILD)-address/tests/fuzz && mkdir -p corpus && \
	  ./oneflash_fuzz corpus -max_total_time=$(FUZZ_SECONDS) -max_len=512 -len_control=0 \
	    -entropic_scale_per_exec_time=1 -timeout=60

# On a GPU: measures the constants of src/plan/tuning.h anew.
refit: library $(call needs,bench)
	$(RUN) tools/refit.py
	clang-format -i src/plan/tuning.h

# For this machine. The alias wheels suit any.
wheels: $(call needs,build)
	"$(PYTHON)" -m pip wheel --no-deps --wheel-dir dist .
	"$(PYTHON)" python/wheels/alias_wheels.py dist

# Releases: see docs/releasing.md. The options reach the recipes through the environment.
TOOLS := $(or $(ONEFLASH_TOOLS),.tools)
RELEASE := $(TOOLS)/venv/bin/python -m release

fatbins: $(TOOLS)/venv/ready
	$(RELEASE) fatbins --kernels "$$KERNELS"

release: $(TOOLS)/venv/ready
	$(RELEASE) build --kernels "$$KERNELS" $${FATBINS:+--fatbins "$$FATBINS"} $${URL:+--url "$$URL"}

reproduce: $(TOOLS)/venv/ready
	$(RELEASE) reproduce $${FATBINS:+--fatbins "$$FATBINS"}

test-foreign: $(TOOLS)/venv/ready
	$(RELEASE) suite $${SYSTEM:+--system "$$SYSTEM"}

compat: $(TOOLS)/venv/ready
	$(RELEASE) compat $$CELLS; status=$$?; $(RELEASE) table; exit $$status

$(TOOLS)/venv/ready: release/requirements.txt
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

clean:
	rm -rf $(BUILD) $(BUILD)-address $(BUILD)-thread build-release dist dist.new dist.old .venv

# Installs one dependency group of pyproject.toml.
.venv/has-%: pyproject.toml | .venv/bin/pip
	"$(PYTHON)" -m pip install --quiet --group $*
	touch $@

.venv/bin/pip:
	python3 -m venv --upgrade-deps .venv
