PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo lab export docs test check-export lint test-notebooks test-library bench

setup: .venv/.ready

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	ln -sf nbdev-test $(BIN)/nbdev_test
	touch $@

demo: setup
	$(BIN)/uni3d demo

lab: setup
	$(BIN)/jupyter lab nbs/index.ipynb

export: setup
	$(BIN)/ruff format --quiet nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# The course as a site, in _docs/. It needs Quarto on the PATH.
docs: setup
	@command -v quarto >/dev/null || { echo "install Quarto first: conda install -c conda-forge quarto"; exit 1; }
	$(BIN)/nbdev-docs

# The two halves run side by side, so idle threads must sleep and not spin.
test: check-export lint
	OMP_WAIT_POLICY=PASSIVE $(MAKE) -j2 test-notebooks test-library

test-library: setup
	$(BIN)/pytest

# Exports into an empty folder, which also finds modules whose notebook is gone.
check-export: setup
	@set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	cp -R nbs pyproject.toml "$$copy"; \
	(cd "$$copy" && "$(CURDIR)/$(BIN)/nbdev-export"); \
	diff -r -x __pycache__ -x assets -x py.typed uni3d "$$copy/uni3d" \
		|| { echo "uni3d/ differs from the notebooks: run 'make export'"; exit 1; }

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-notebooks: setup
	$(BIN)/nbdev_test --n-workers 0

bench: setup
	$(BIN)/python -m pip install --quiet -e ".[dev,bench]"
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/reconstruct.py
	$(BIN)/python benchmarks/panorama.py
	$(BIN)/python benchmarks/relations.py
