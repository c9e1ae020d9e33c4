.PHONY: quickstart test lint benchmarks setup

# sapien 2.2.2, which ManiSkill2 needs, has wheels for these Pythons only.
PYTHON ?= $(shell tools/find_python.sh 3.11 3.10)
VENV ?= .venv
TESTS ?= not slow

quickstart: setup
	$(VENV)/bin/python tools/run_rl.py configs/quickstart.py $(ARGS)

test: setup
	$(VENV)/bin/python -m pytest -m "$(TESTS)" $(ARGS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmarks: setup
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[benchmarks]"
	$(VENV)/bin/python -m benchmarks $(ARGS)

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	tools/make_venv.sh "$(PYTHON)" "$(VENV)" constraints.txt maniskill2,export,dev
	touch $@
