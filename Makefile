PYTHON ?= python3
SUBJECT ?= attnref
export SUBJECT
# PYTHON-TORCH: the oldest of both, the newest torch, and the newest Python with the newest torch built for it.
PAIRS ?= 3.11-2.6 3.13-2.14 3.14-2.10

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Only the plugins named in the packaged ini are loaded, whatever else is installed or exported.
CLAUSES = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_ADDOPTS= PYTEST_PLUGINS= $(BIN)/python
PYTEST := -m pytest -c spec/attnspec/clauses/pytest.ini spec/attnspec/clauses

.PHONY: spec test lint compat live bench survey docs snapshots

spec: .venv/spec.stamp
	@$(CLAUSES) $(PYTEST) --subject "$$SUBJECT"

test: lint .venv/libraries.stamp
	$(CLAUSES) -m coverage run $(PYTEST)
	$(BIN)/coverage report
	$(BIN)/pytest -n auto --dist loadfile -q

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compat: $(PAIRS:%=compat-%)

compat-%: BIN = .compat/$*/bin
compat-%: .compat/%.stamp
	$(BIN)/python -c 'import sys, torch; print("Python", sys.version.split()[0], "with torch", torch.__version__)'
	$(CLAUSES) $(PYTEST)
	$(BIN)/pytest -n auto --dist loadfile -q -rfEs

live: .venv/live.stamp
	$(BIN)/pytest -m live

bench: .venv/libraries.stamp
	$(BIN)/python -m compileall -q spec/attnspec impl  # as an installed wheel is
	$(BIN)/python bench/commands.py
	$(BIN)/python bench/reference.py
	$(BIN)/python bench/instances.py
	$(if $(CHECKOUTS),$(BIN)/python bench/public.py "$(CHECKOUTS)")
	$(BIN)/python bench/architectures.py

survey: .venv/libraries.stamp
	$(if $(CHECKOUTS),,$(error Give the folder of checkouts: make survey CHECKOUTS=FOLDER))
	$(BIN)/python bench/survey.py "$(CHECKOUTS)"

docs: .venv/spec.stamp
	$(BIN)/python -m attnspec.pages docs

snapshots: .venv/spec.stamp
	$(CLAUSES) $(PYTEST) --snapshot-update

.venv/spec.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip
	$(INSTALL) --editable .
	@touch $@

.venv/dev.stamp: .venv/spec.stamp
	$(INSTALL) --group dev
	@touch $@

.venv/libraries.stamp .venv/live.stamp: .venv/%.stamp: .venv/dev.stamp
	$(INSTALL) --group $*
	@touch $@

# Naming torch again stops pip from replacing it to suit some other package.
.PRECIOUS: .compat/%.stamp
.compat/%.stamp: VERSIONS = $(subst -, ,$*)
.compat/%.stamp: pyproject.toml
	rm -rf .compat/$*
	micromamba create --yes --quiet --prefix "$(CURDIR)/.compat/$*" --override-channels --channel conda-forge \
		python=$(word 1,$(VERSIONS)) "pytorch=$(word 2,$(VERSIONS))=cpu*" "pip>=25.1"
	.compat/$*/bin/python -m pip install --quiet "torch==$(word 2,$(VERSIONS)).*" --editable . --group dev --group libraries
	@touch $@
