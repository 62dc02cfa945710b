# Each target makes the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0

# A pair is a version of Python and one of torch. Its Python, such as python3.13, has to be on PATH.
pinned = $(shell sed -n 's/^\(\# \)*$(1)==//p' requirements-newest.txt)
NEWEST := $(call pinned,python)-$(call pinned,torch)
PAIRS ?= 3.12-2.11.0 3.12-2.12.1 3.11-2.13.0 3.10-2.14.1 3.14-2.15.0 $(NEWEST)
PYTEST = pytest -n auto --maxprocesses 8

# The tests that face torch's internals and Python's bytecode.
FACING = tests/_torch tests/runtime/test_calls.py tests/runtime/test_training.py::test_gradcheck \
	$(addprefix tests/capture/test_,python_versions.py loops.py faults.py meaning.py::test_scenario \
	meaning.py::test_rewritten_loops_and_branches_do_what_the_function_does \
	flattening.py::test_other_forms flattening.py::test_export \
	branches.py::test_the_same_without_code_generation branches.py::test_export) \
	$(addprefix tests/api/test_,deployment.py::test_a_detector_runs_as_a_package \
	versions.py::test_this_torch_has_been_reviewed)

.PHONY: test test-slow test-newest test-versions lint demo bench bench-libraries bench-programs bench-streams

test: .venv/installed
	.venv/bin/$(PYTEST)

test-slow: .venv/installed
	.venv/bin/$(PYTEST) -m slow

test-newest: .venv-$(NEWEST)/installed
	.venv-$(NEWEST)/bin/$(PYTEST) $(FACING)

test-versions: $(PAIRS:%=.venv-%/installed)
	status=0; for pair in $(PAIRS); do \
		.venv-$$pair/bin/$(PYTEST) $(TESTS) || status=1; \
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

bench-programs: .venv-programs/installed
	.venv-programs/bin/python -m benchmarks.libraries programs
	.venv-programs/bin/python -m benchmarks.libraries fields

bench-streams: .venv-programs/installed
	.venv-programs/bin/python -m benchmarks.streams
	.venv-programs/bin/python -m benchmarks.overheads
	.venv-programs/bin/python -m benchmarks.upstream
	.venv-programs/bin/python -m benchmarks.groups
	.venv-programs/bin/python -m benchmarks.groups --growth

define pair
.venv-$(1)/installed: PYTHON = python$(word 1,$(subst -, ,$(1)))
.venv-$(1)/installed: TORCH = torch==$(word 2,$(subst -, ,$(1)))
.venv-$(1)/installed: EXTRAS = test
endef
$(foreach each,$(sort $(PAIRS) $(NEWEST)),$(eval $(call pair,$(each))))

.venv-$(NEWEST)/installed: MORE = torchvision
.venv-demo/installed .venv-programs/installed: TORCH = torch==$(call pinned,torch)
# PyTorch Geometric needs torch.jit.script, which torch 2.16 lacks.
.venv-libraries/installed: TORCH = torch==2.14.1
.venv-libraries/installed .venv-programs/installed: EXTRAS = test,libraries
.venv/installed: EXTRAS = test,lint
.venv-demo/installed: EXTRAS = demo
.venv-bench/installed: EXTRAS = bench

%/installed: pyproject.toml requirements-newest.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "$(TORCH)" $(MORE) --editable ".[$(EXTRAS)]"
	touch $@
