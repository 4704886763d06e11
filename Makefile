PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-benchmarks lint reference

install: $(INSTALLED)

# torch goes first and alone, so that no other package's range chooses its build.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/prism demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Every benchmark once, at a small size. For the peers too, set PRISM_PEERS_PYTHON to their Python.
test-benchmarks: install
	PRISM_SLOW_TESTS=1 $(BIN)/pytest tests/benchmarks --durations 10

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python docs/reference.py
