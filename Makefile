.PHONY: quickstart test lint benchmarks gpu-check setup setup-ms3 test-ms3

# sapien 2.2.2, which ManiSkill2 needs, has wheels for these Pythons only.
PYTHON ?= $(shell tools/find_python.sh 3.11 3.10)
VENV ?= .venv
VENV_MS3 ?= .venv-ms3
TESTS ?= not slow
# A file stays in one process, since its tests share runs.
PARALLEL ?= --numprocesses auto --maxprocesses 4 --dist loadfile

quickstart: setup
	$(VENV)/bin/python tools/run_rl.py configs/quickstart.py $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -m "$(TESTS)" $(PARALLEL) $(ARGS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmarks: setup
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[benchmarks]"
	$(VENV)/bin/python -m benchmarks $(ARGS)

gpu-check: setup
	$(VENV)/bin/python -m benchmarks.gpu_check $(ARGS)

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	tools/make_venv.sh "$(PYTHON)" "$(VENV)" constraints.txt maniskill2,planner,export,pretrained,pusht,lerobot,rlds,zarr,dev
	touch $@

test-ms3: setup-ms3
	OMP_NUM_THREADS=1 $(VENV_MS3)/bin/python -m pytest -m maniskill3 tests/sim/maniskill3 $(ARGS)

setup-ms3: $(VENV_MS3)/installed $(VENV_MS3)/vulkan-works

$(VENV_MS3)/installed: pyproject.toml constraints-ms3.txt
	tools/make_venv.sh "$(PYTHON)" "$(VENV_MS3)" constraints-ms3.txt maniskill3,test
	touch $@

$(VENV_MS3)/vulkan-works: $(VENV_MS3)/installed
	$(VENV_MS3)/bin/python -m pyrl.sim.vulkan_software
	touch $@
