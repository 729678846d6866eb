# Needs only Python and make. Everything is installed inside this folder.
PYTHON ?= python3
UV := .venv-uv/bin/uv
BIN := .venv/bin
# pyenv hides the Pythons that are not selected, so show them to uv.
PYENV_BINS := $(subst $() ,,$(addprefix :,$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[2-9]*/bin)))

.PHONY: demo test lint install

demo: install
	$(BIN)/raycd demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt | $(UV)
	test -x $(BIN)/python || PATH="$$PATH$(PYENV_BINS)" $(UV) venv --python '>=3.12,<3.14' .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraints constraints.txt \
		--editable '.[morph,roma,planetary-computer]' --group dev --group benchmarks
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
