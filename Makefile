# Each target makes its own virtual environment in .venvs/, and builds the core in place.

PYTHON ?= python3
MINUTES ?= 10
# Further requirements for a new environment, such as a CPU build of PyTorch.
PINS ?=
SOURCES := setup.py pyproject.toml $(wildcard $(addprefix replaymem/_core/*.,pyx pxd h))

.PHONY: demo test test-all soak bench lint asv wheel clean
.PRECIOUS: .venvs/%/ready

demo: .venvs/demo/ready
	OPENBLAS_NUM_THREADS=1 .venvs/demo/bin/python -m examples.cartpole_dqn

test: .venvs/test/ready
	.venvs/test/bin/python -m pytest

# With the heavy extras, and no test may be skipped for a missing one.
test-all: .venvs/test-all/ready
	.venvs/test-all/bin/python -m pytest --no-missing-extras

soak: .venvs/test/ready
	.venvs/test/bin/python -m tests.soak $(MINUTES)

bench: .venvs/bench/ready
	.venvs/bench/bin/python -m benchmarks $(ONLY)

lint: .venvs/lint/ready
	.venvs/lint/bin/ruff check .
	.venvs/lint/bin/ruff format --check .
	PATH="$$PWD/.venvs/lint/bin:$$PATH" cython-lint replaymem/_core/*.pyx replaymem/_core/*.pxd
	.venvs/lint/bin/mypy
	.venvs/lint/bin/python -m mypy.stubtest --mypy-config-file pyproject.toml \
		--allowlist .ci/stubtest-allowlist.txt replaymem._core

# asv builds and measures the last commit, not the working tree.
asv: .venvs/asv/ready
	test -f ~/.asv-machine.json || .venvs/asv/bin/asv machine --yes
	.venvs/asv/bin/asv run --show-stderr $(ASV_FLAGS) 'HEAD^!'

wheel:
	$(PYTHON) -m venv .venvs/wheel
	.venvs/wheel/bin/python -m pip install --quiet build
	rm -rf dist
	.venvs/wheel/bin/python -m build

clean:
	rm -rf .venvs .asv/env build dist *.egg-info replaymem/_core/*.so

.venvs/asv/ready:
	$(PYTHON) -m venv .venvs/asv
	.venvs/asv/bin/python -m pip install --quiet 'asv>=0.6.4' virtualenv
	touch $@

.venvs/%/ready: $(SOURCES)
	$(PYTHON) -m venv .venvs/$*
	@echo "Compiling the core and installing the '$*' extra; this takes a minute or two."
	.venvs/$*/bin/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
