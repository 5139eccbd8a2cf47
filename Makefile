# Everything is installed into .venv and built under build/. `make test CUDA=ON` insists on the CUDA back end.
PYTHON ?= python3
CUDA ?= AUTO
OPENCL ?= AUTO
FUZZ_SECONDS ?= 300
JOBS ?= $(shell nproc)

VENV := $(CURDIR)/.venv
PIP := $(VENV)/bin/pip --disable-pip-version-check
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_EXPORT_COMPILE_COMMANDS := ON
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
export CTEST_PARALLEL_LEVEL ?= $(JOBS)

# The C++ tests and the Python packages are several builds of one library. With ccache, only the first compiles it.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR := $(CURDIR)
# CMake and pip would call the compiler by different names, which ccache tells apart.
export CXX
# So it does the paths of one toolkit, which differ where nvcc is reached through a link or a script.
export CUDACXX ?= $(realpath $(shell nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/.* _HERE_=//p' | head -1)/nvcc)
# ccache takes -gencode for a debug flag, and would tell the folders apart.
export CCACHE_NOHASHDIR := 1
endif

# Without isolation the build folder stays valid, so that only what has changed is compiled.
SETTINGS = --no-build-isolation -Ccmake.define.SEQKERN_CUDA=$(CUDA) -Ccmake.define.SEQKERN_OPENCL=$(OPENCL)
INSTALL = $(PIP) install $(SETTINGS) -Cbuild-dir=build/python
CXX_FILES = $(shell git ls-files '*.h' '*.c' '*.cc' '*.cuh' '*.cu' '*.cl')

.PHONY: run wheel test test-cpp test-neon test-python test-packages test-sanitized test-large test-architectures fuzz lint develop configure

run: $(VENV)/ready
	$(INSTALL) .
	$(VENV)/bin/seqkern demo

wheel: CUDA = ON
wheel: OPENCL = ON
wheel: $(VENV)/ready
	$(PIP) install 'auditwheel>=6.4' patchelf
	rm -f build/seqkern-*.whl
	SEQKERN_PORTABLE_WHEEL=1 $(PIP) wheel $(SETTINGS) -Cbuild-dir=build/wheel --no-deps --wheel-dir build .
	$(VENV)/bin/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/seqkern-*.whl

test: test-cpp test-neon test-python test-packages

test-cpp: configure
	cmake --build --preset test
	ctest --preset test

test-neon: $(VENV)/ready
ifeq ($(and $(shell command -v aarch64-linux-gnu-g++),$(shell command -v qemu-aarch64),$(wildcard /usr/src/googletest)),)
	@echo "The NEON tests are skipped: they need aarch64-linux-gnu-g++, qemu-aarch64 and /usr/src/googletest."
else
	cmake --workflow --preset neon
endif

# Work stealing deals the tests in long stretches, so that neighbours still share their references and fixtures.
test-python: develop
	$(VENV)/bin/pytest --numprocesses $(JOBS) --dist worksteal

# These builds have CUDA only where it is insisted on: without ccache, each would compile it again.
test-packages: develop configure
	tests/packages/python.sh $(if $(filter ON,$(CUDA)),ON,OFF)

test-sanitized: $(VENV)/ready
	cmake --workflow --preset sanitize

test-large: develop
	$(VENV)/bin/pytest tests/large

test-architectures: develop
	SEQKERN_TEST_ARCHITECTURES=all $(VENV)/bin/pytest -rfEsx -k test_architecture tests/python/package

fuzz: $(VENV)/ready
	cmake --preset fuzz
	cmake --build build/fuzz --target seqkern_fuzzer
	mkdir -p build/fuzz/corpus
	cd build/fuzz && tests/cpp/seqkern_fuzzer -max_len=256 -max_total_time=$(FUZZ_SECONDS) corpus

# clang-tidy leaves out the .cu files: clang does not follow the newest CUDA headers.
lint: develop configure
	clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(VENV)/bin/python .ci/tidy.py --jobs $(JOBS) build/test src tests
	$(VENV)/bin/python .ci/tidy.py --jobs $(JOBS) build/python python

develop: $(VENV)/ready
	$(INSTALL) -Ccmake.define.SEQKERN_WARNINGS_AS_ERRORS=ON '.[test,lint]'

configure: $(VENV)/ready
	cmake --preset test -DSEQKERN_CUDA=$(CUDA) -DSEQKERN_OPENCL=$(OPENCL)

# pip has -C from 23.1 on, which is newer than Debian 12's.
$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=23.1' ninja 'scikit-build-core>=0.11.2' 'nanobind>=3.1,<4'
	touch $@
