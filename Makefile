PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test drills lint setup

demo: .venv/installed
	$(BIN)/daliclip demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m 'not drill'

drills: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m drill

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
