PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Some tests start a new Python, which must be free to keep its compiled files.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test test-all lint pytest

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/qktrace demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@if command -v npx >/dev/null; then npx --yes @biomejs/biome@2.6.11 check --error-on-warnings; \
	else echo "Node.js is not installed, so the viewer's JavaScript is not linted"; fi

pytest: $(INSTALLED)
	$(PYTEST) $(CASES)

test: $(INSTALLED)
	$(MAKE) --jobs=2 lint pytest

test-all: $(INSTALLED)
	$(MAKE) --jobs=2 lint pytest CASES=--all-cases
