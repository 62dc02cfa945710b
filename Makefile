# Each target makes the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: test test-slow lint demo bench

test: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 8

test-slow: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 8 -m slow

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.cpu

.venv/installed: EXTRAS = test,lint
.venv-demo/installed: EXTRAS = demo
.venv-bench/installed: EXTRAS = bench

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "$(TORCH)" --editable ".[$(EXTRAS)]"
	touch $@
