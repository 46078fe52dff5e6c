PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= build/lowest

.PHONY: demo test test-lowest lint

demo: $(VENV)/installed
	$(VENV)/bin/python -m amc.train --model mobilenetv2 --flops 0.5

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest

# The tests with every requirement at its lower bound. It downloads a second PyTorch.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/python -m pip install uv
	$(LOWEST_VENV)/bin/uv pip install --python $(LOWEST_VENV) --resolution lowest-direct -e ".[dev]"
	$(LOWEST_VENV)/bin/python -m pytest

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p amc

$(VENV)/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e ".[dev]"
	touch $@
