PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python -m

.PHONY: demo test test-slow lint bench reproduce

demo: $(VENV)/.installed
	$(RUN) vovkjax

test: $(VENV)/.installed-test
	$(RUN) pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.installed-test
	$(RUN) pytest -n 2 --dist loadfile -m slow

lint: $(VENV)/.installed-test
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy vovkjax

# OpenBLAS must choose its own kernels, or the timings depend on the caller's shell.
bench: $(VENV)/.installed-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(RUN) benchmarks.run

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(RUN) pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	$(RUN) pip install --quiet --editable '.[$*]'
	touch $@
