# make demo, make test and make lint each set up what they need, in .venv and build.
# To use an existing Python and install nothing: make test PYTHON=python3
# Only the GPUs present are compiled for, unless you say: make test ARCHITECTURES=all

ARCHITECTURES ?= native
BUILD ?= build
PYTEST_FLAGS ?= -n auto --maxprocesses 6
EMULATED_FLAGS ?= --sample 0

MAKEFLAGS += --no-print-directory

ifndef PYTHON
PYTHON := $(CURDIR)/.venv/bin/python
export PATH := $(CURDIR)/.venv/bin:$(PATH)
needs = .venv/has-$(1)
endif

LIBRARY := $(abspath $(BUILD))/liboneflash.$(if $(filter Darwin,$(shell uname)),dylib,so)
RUN = PYTHONPATH="$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}" ONEFLASH_LIBRARY="$(LIBRARY)" "$(PYTHON)"
CONFIGURE := cmake -S . -B $(BUILD) --log-level=WARNING "-DONEFLASH_CUDA_ARCHITECTURES=$(ARCHITECTURES)"
COMPILE := cmake --build $(BUILD) --parallel $(shell getconf _NPROCESSORS_ONLN)

.PHONY: demo test test-emulated lint library wheels fatbins release reproduce test-foreign compat clean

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
	"$(PYTHON)" .ci/tidy.py $(BUILD)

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
	rm -rf $(BUILD) build-release dist dist.new dist.old .venv

# Installs one dependency group of pyproject.toml.
.venv/has-%: pyproject.toml | .venv/bin/pip
	"$(PYTHON)" -m pip install --quiet --group $*
	touch $@

.venv/bin/pip:
	python3 -m venv --upgrade-deps .venv
