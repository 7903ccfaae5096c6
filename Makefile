# Each target makes its own virtual environment in .venvs/. They share one core, built in place.

PYTHON ?= python3
MINUTES ?= 10
RUNS ?= 20000
# Further requirements for a new environment, such as a CPU build of PyTorch.
PINS ?=
# The commit of each release that was the first to write some format.
RELEASES := 1991538 768ca1a
SOURCES := setup.py replaymem/_core/api/faces.py \
	$(shell find replaymem -name '*.pyx' -o -name '*.pxd' -o -name '*.h')
CORE := .venvs/build/core
CORE_TESTS := tests/memory tests/stats/test_running_stats.py \
	$(filter-out $(addprefix tests/buffer/test_,endurance.py interrupts.py travel.py), \
		$(wildcard tests/buffer/test_*.py))

.PHONY: demo test test-all test-lowest test-lerobot bench-lerobot releases soak endurance sanitize fuzz cross windows macos bench bench-release lint api asv wheel clean
.PRECIOUS: .venvs/%/ready build/releases/%/built

demo: $(CORE) .venvs/demo/ready
	OPENBLAS_NUM_THREADS=1 .venvs/demo/bin/python -m examples.cartpole_dqn

test: $(CORE) .venvs/test/ready
	OPENBLAS_NUM_THREADS=1 .venvs/test/bin/python -m pytest

# With the heavy extras, and no test may be skipped for a missing one.
test-all: $(CORE) .venvs/test-all/ready
	OPENBLAS_NUM_THREADS=1 .venvs/test-all/bin/python -m pytest --no-missing-extras $(TEST_FLAGS)

# With every package at exactly its lower bound. Minari is left out: it needs NumPy 2.
test-lowest: $(CORE) .venvs/lowest/ready
	OPENBLAS_NUM_THREADS=1 .venvs/lowest/bin/python -m pytest $(TEST_FLAGS)

# They need PYTHON=python3.12 or later, and FFmpeg's libraries. FOLDERS names real datasets.
test-lerobot: .venvs/test-lerobot/core
	.venvs/test-lerobot/bin/python -m pytest tests/integrations/lerobot_cases.py \
		$(FOLDERS:%=--lerobot-folder=%) $(TEST_FLAGS)

bench-lerobot: .venvs/test-lerobot/core
	.venvs/test-lerobot/bin/python -m benchmarks.races.lerobot $(firstword $(FOLDERS))

# It needs the git history, and network namespaces for Ray.
releases: $(CORE) .venvs/test-all/ready $(RELEASES:%=build/releases/%/built)
	OPENBLAS_NUM_THREADS=1 .venvs/test-all/bin/python -m tests.releases $(RELEASES:%=build/releases/%)

soak: $(CORE) .venvs/test/ready
	.venvs/test/bin/python -m tests.soak $(MINUTES)

endurance: $(CORE) .venvs/test/ready
	.venvs/test/bin/python -m tests.endurance 100000000
	for place in shared "shared compress" "shared text" "directory text" "directory jpeg"; do \
		.venvs/test/bin/python -m tests.crashes 1000 $$place || exit; done
	for place in shared directory; do \
		.venvs/test/bin/python -m tests.update_crashes 1000 $$place || exit; \
		.venvs/test/bin/python -m tests.update_crashes 1000 $$place text || exit; \
		.venvs/test/bin/python -m tests.vector_crashes 1000 $$place || exit; done

# On a copy of the tree, so that the usual core stays in place. It needs GCC.
sanitize: .venvs/build/ready .venvs/test/ready
	mkdir -p build/checked
	tar -c --exclude='*.so' setup.py pyproject.toml README.md replaymem benchmarks tests \
		| tar -x -C build/checked
	cd build/checked && REPLAYMEM_BUILD=checked ../../.venvs/build/bin/python setup.py -q build_ext -i
	cd build/checked && PYTHONMALLOC=malloc \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OPENBLAS_NUM_THREADS=1 KILLS=10 \
		../../.venvs/test/bin/python -m pytest -q --capture=sys -m "not unsanitized" $(CORE_TESTS)

fuzz: $(CORE) .venvs/fuzz/ready
	.venvs/fuzz/bin/python -m tests.fuzz $(RUNS) $(ONLY)

CROSS_FLAGS := -O3 -Wall -Werror -Wno-unused-function -pthread -I replaymem/_core/include tests/kernels.c -lm
cross:
	mkdir -p build
	$(CC) $(CROSS_FLAGS) -fsanitize=address,undefined -fno-sanitize-recover=all -o build/kernels
	build/kernels
	aarch64-linux-gnu-gcc $(CROSS_FLAGS) -static -o build/kernels-arm && qemu-aarch64 build/kernels-arm
	x86_64-w64-mingw32-gcc-posix $(CROSS_FLAGS) -o build/kernels.exe

windows: .venvs/zig/ready
	tests/platforms/windows.sh $(TEST_FLAGS)

macos: .venvs/zig/ready
	tests/platforms/macos.sh

bench: $(CORE) .venvs/bench/ready
	.venvs/bench/bin/python -m benchmarks $(ONLY)

bench-release: $(CORE) .venvs/test-all/ready build/releases/$(firstword $(RELEASES))/built
	OPENBLAS_NUM_THREADS=1 .venvs/test-all/bin/python -m benchmarks.races.release \
		build/releases/$(firstword $(RELEASES)) $(ONLY)

lint: $(CORE) .venvs/lint/ready
	.venvs/lint/bin/ruff check .
	.venvs/lint/bin/ruff format --check .
	PATH="$$PWD/.venvs/lint/bin:$$PATH" cython-lint $(filter-out %.h %.py,$(SOURCES))
	.venvs/lint/bin/mypy
	.venvs/lint/bin/python -m mypy.stubtest --mypy-config-file pyproject.toml \
		--allowlist .ci/stubtest-allowlist.txt replaymem._core replaymem._util.interrupts

api: $(CORE) .venvs/test-all/ready
	.venvs/test-all/bin/python -m docs.write_api

# asv builds and measures the last commit, not the working tree.
asv: .venvs/asv/ready
	test -f ~/.asv-machine.json || .venvs/asv/bin/asv machine --yes
	.venvs/asv/bin/asv run --show-stderr $(ASV_FLAGS) 'HEAD^!'

wheel: .venvs/build/ready
	rm -rf dist
	.venvs/build/bin/python -m build

clean:
	rm -rf .venvs .asv/env build dist *.egg-info
	find replaymem \( -name '*.so' -o -name '*.pyd' \) -delete

$(CORE): $(SOURCES) .venvs/build/ready
	@echo "Compiling the core; the first time, this takes about a minute."
	.venvs/build/bin/python setup.py --quiet build_ext --inplace
	touch $@

# Its Python may be another than the usual core's.
.venvs/test-lerobot/core: $(SOURCES) .venvs/test-lerobot/ready
	.venvs/test-lerobot/bin/python setup.py --quiet build_ext --inplace
	touch $@

build/releases/%/built: .venvs/build/ready
	mkdir -p $(@D)
	git archive --output=$(@D).tar $*
	tar -x -f $(@D).tar -C $(@D)
	cd $(@D) && ../../../.venvs/build/bin/python setup.py --quiet build_ext --inplace
	touch $@

.venvs/build/ready:
	$(PYTHON) -m venv .venvs/build
	.venvs/build/bin/python -m pip install --quiet build 'setuptools>=77' 'Cython>=3.1' 'numpy>=2'
	touch $@

.venvs/zig/ready:
	$(PYTHON) -m venv .venvs/zig
	.venvs/zig/bin/python -m pip install --quiet 'setuptools>=77' 'Cython>=3.1' 'numpy>=2' 'ziglang>=0.17'
	touch $@

.venvs/asv/ready:
	$(PYTHON) -m venv .venvs/asv
	.venvs/asv/bin/python -m pip install --quiet 'asv>=0.6.4' virtualenv
	touch $@

.venvs/lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venvs/lowest
	sed -n '/^dependencies/,/^test-all/p' pyproject.toml | grep -o '"[^"]*>=[0-9.]*"' \
		| sed 's/"//g; s/\[.*\]//; s/>=/==/' | sort -u >.venvs/lowest/bounds.txt
	REPLAYMEM_BUILD=none .venvs/lowest/bin/python -m pip install --quiet --editable \
		'.[test,sb3,ray,lerobot,zarr]' ale-py opencv-python-headless \
		--constraint .venvs/lowest/bounds.txt $(PINS)
	touch $@

.venvs/%/ready: pyproject.toml
	$(PYTHON) -m venv .venvs/$*
	REPLAYMEM_BUILD=none .venvs/$*/bin/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
