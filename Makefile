# Every target needs python3 and make, the tests a C compiler too. Each installs the rest into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More arguments for the target's command, as in: make test ARGS="-k embedded"
ARGS ?=

.PHONY: demo test lint docs bench generated

demo: $(VENV)/.has-demo
	$(VENV)/bin/dbscan-db demo $(ARGS)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

# Writes the manual to site/. A broken link or an unresolved API reference fails the build.
docs: $(VENV)/.has-docs
	$(VENV)/bin/zensical build --clean --strict $(ARGS)

bench: $(VENV)/.has-bench
	$(VENV)/bin/python -m benchmarks $(ARGS)

generated: $(VENV)/.has-test
	$(VENV)/bin/python docs/options.py
	$(VENV)/bin/python tools/generate_keywords.py

# Stands for one installed extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("dbscan_db needs Python 3.15 or later; name one, as in: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)
