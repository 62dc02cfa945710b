# Each target makes the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: test test-slow test-versions lint demo bench bench-libraries bench-programs

test: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 8

test-slow: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses 8 -m slow

VERSIONS ?= 2.11.0 2.13.0 2.14.1

test-versions: $(VERSIONS:%=.venv-%/installed)
	status=0; for version in $(VERSIONS); do \
		.venv-$$version/bin/pytest -n auto --maxprocesses 8 $(TESTS) || status=1; \
	done; exit $$status

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.cpu

bench-libraries: .venv-libraries/installed
	.venv-libraries/bin/python -m benchmarks.libraries

bench-programs: .venv-libraries/installed
	.venv-libraries/bin/python -m benchmarks.libraries programs
	.venv-libraries/bin/python -m benchmarks.libraries fields

$(foreach v,$(VERSIONS),$(eval .venv-$(v)/installed: TORCH = torch==$(v)))
$(VERSIONS:%=.venv-%/installed): EXTRAS = test
.venv-libraries/installed: TORCH = torch==2.14.1
.venv-libraries/installed: EXTRAS = test,libraries
.venv/installed: EXTRAS = test,lint
.venv-demo/installed: EXTRAS = demo
.venv-bench/installed: EXTRAS = bench

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "$(TORCH)" --editable ".[$(EXTRAS)]"
	touch $@
