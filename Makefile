PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUDIES ?= flamby_heart pfedme fedprox dp_sgd mcmahan heterofl bucketing pfllib fedpac niid_bench
PEER := $(VENV)-pfl

.PHONY: run test test-slow test-gpu test-gpu-standin lint docs bench reproduce

run: $(VENV)/.installed
	$(BIN)/python -m launch +experiment=fedprox $(ARGS)

test: KIND = not slow
test-slow: KIND = slow

# The tests start hundreds of processes, which must not each compile the package.
test test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q simulator
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m "$(KIND)" $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/runtime/test_gpu.py $(ARGS)

test-gpu-standin: $(VENV)/.installed-dev
	PYTHONPATH=tests/standins/cuda_device $(BIN)/python -m pytest tests/runtime/test_gpu.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run benchmarks/*.sh docker/*.sh examples/*.sbatch

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.installed-dev $(PEER)/.installed
	$(BIN)/python benchmarks/peers.py --pfl-python $(PEER)/bin/python $(ARGS)
	$(BIN)/python benchmarks/language.py
	$(BIN)/python benchmarks/stacking.py
	$(BIN)/python benchmarks/engines.py
	$(BIN)/python benchmarks/scoring.py
	$(BIN)/python benchmarks/personal.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/sweep.py

reproduce: $(VENV)/.installed
	for study in $(STUDIES); do $(BIN)/fedstack study $$study $(ARGS) || exit; done

# pfl gets an environment of its own, with the same torch as ours.
$(PEER)/.installed: $(VENV)/.installed
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --quiet 'pfl==0.6.*' \
		"torch==$$($(BIN)/python -c 'import torch; print(torch.__version__.split("+")[0])')"
	touch $@

$(VENV)/.installed-dev: EXTRAS = [dev]
$(VENV)/.installed $(VENV)/.installed-dev: setup.cfg setup.py constraints.txt $(wildcard simulator/kernels/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.$(EXTRAS)'
	touch $(VENV)/.installed $@
