PYTHON ?= python3
VENV ?= .venv
BENCHMARKS ?= run laplace online experts estimators certificates
RUN = $(VENV)/bin/python -m

.PHONY: demo test test-slow lint bench reproduce notebooks docs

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

# particles pins an old NumPy that it does not need, so it comes without its requirements.
# OpenBLAS must choose its own kernels, or the timings depend on the caller's shell.
bench: $(VENV)/.installed-bench
	$(RUN) pip install --quiet --no-deps particles
	for name in $(BENCHMARKS); do \
	    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(RUN) benchmarks.$$name || exit; \
	done

reproduce: $(VENV)/.installed-reproduce
	$(RUN) benchmarks.reproduce

notebooks: $(VENV)/.installed-notebooks
	$(VENV)/bin/python notebooks/execute.py

docs: $(VENV)/.installed
	$(VENV)/bin/python docs/reference.py

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(RUN) pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	$(RUN) pip install --quiet --editable '.[$*]'
	touch $@
