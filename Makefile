# Everything is installed into .venv, from a release wheel, as a user would get it.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find rust python -type f -not -path '*/__pycache__/*' -not -name '*.so')

.PHONY: install demo test lint

install: .venv/installed

# make demo DATA=/usr/share/datasets/fashion-mnist
demo: install
	$(BIN)/python examples/train_classifier.py $(DATA)

test: install
	$(BIN)/pytest -q

lint: .venv/tools
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

.venv/installed: .venv/tools $(SOURCES)
	rm -rf dist
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out dist
	$(BIN)/pip install -q --force-reinstall --no-deps dist/*.whl
	touch $@
