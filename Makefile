PYTHON ?= python3
BIN := .venv/bin
CYTHON := $(shell find -L src -name '*.pyx' -o -name '*.pxd')
BUILD_INPUTS := pyproject.toml setup.py $(CYTHON) $(wildcard src/joulepace/qtm/kernels/*)

ARM := build/arm
# More than there are cores, since most tests wait for other processes.
TEST_JOBS ?= 5

# The tests start hundreds of processes, and each would compile our modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench chaos demo test test-arm arm-wheel lint clean

demo: .venv/installed
	$(BIN)/joulepace demo

test: .venv/installed-dev
	$(BIN)/pytest -n $(TEST_JOBS) --dist loadfile $(PYTEST_ARGS)

# FAULTS and SEED may be given. Needs: apt-get install faketime haproxy iproute2
chaos: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python -P -m chaos $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED))

# Needs: apt-get install qemu-user-static gcc-arm-linux-gnueabihf libc6-dev-armhf-cross
test-arm: arm-wheel
	$(ARM)/python -P -m pytest -p no:cacheprovider tests/hal tests/agent/test_sampler.py tests/wire/test_codec.py
	JOULEPACE_ARM=$(abspath $(ARM)) $(BIN)/pytest tests/arm $(PYTEST_ARGS)

arm-wheel: $(ARM)/python
	tests/arm/prepare.sh wheel $(ARM)
	@ls $(ARM)/wheel/*.whl

$(ARM)/python: tests/arm/prepare.sh | .venv/installed-dev
	tests/arm/prepare.sh root $(ARM)

# Alone on the machine. Needs: apt-get install openmpi-bin prometheus-node-exporter
bench: .venv/installed-dev
	$(BIN)/pip install --quiet joblib dask
	for each in pools kernel governing; do $(BIN)/python benchmarks/speed/$$each.py || exit; done

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

clean:
	rm -rf .venv build dist src/*.egg-info $(shell find -L src -name '*.so')

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "joulepace needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
