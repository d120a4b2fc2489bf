PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: install demo test test-slow gpu lint docs benchmark lock

install: .venv/.installed

$(BIN)/python:
	@command -v $(PYTHON) >/dev/null || { echo "segcore needs $(PYTHON). Install it, or pass its path as PYTHON=PATH."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(PIP_FLAGS) -e '.[dev,pretrained,server]'
	@# The dependencies are skipped because one of them, `typing`, shadows the standard library.
	$(BIN)/pip install --quiet --no-deps cityscapesscripts pyquaternion
	touch .venv/.installed $@

demo: .venv/.installed
	$(BIN)/python jobs/train_dssc.py demo
	@echo "To use the segcore command: source $(BIN)/activate"

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Runs the tests of cluster faults and of the commands in the Kubernetes manifests, and the other long tests.
# It requires root on Linux, because the tests run in a network namespace that has only the loopback interface.
test-slow: .venv/.dev
	unshare --net --mount sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest -m slow $(ARGS)

# Runs the GPU tests and benchmarks with the host's Python and PyTorch, and installs nothing.
gpu: PYTHON = python3
gpu:
	$(PYTHON) benchmarks/gpu.py "$(or $(CAMVID),$(error Pass CAMVID=DIRECTORY))" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Regenerates the reference pages. Tests fail if they are out of date.
docs: .venv/.installed
	$(BIN)/python -m segcore.config.reference > docs/settings.md
	$(BIN)/python -m segcore.cli.reference > docs/commands.md

# Runs the benchmarks of docs/performance.md except nnU-Net's. That page describes the SOURCES directory.
# It takes hours, and skips each benchmark whose result is already in FIGURES.
FIGURES ?= build/figures
sources = $(or $(SOURCES),$(error Pass SOURCES=DIRECTORY))
benchmark: $(patsubst %,$(FIGURES)/%.txt,race accuracy loop data formats commands objects api scale)

$(FIGURES)/race.txt: INPUT = "$(sources)" --keep $(FIGURES)/peers
$(FIGURES)/accuracy.txt $(FIGURES)/commands.txt: INPUT = "$(sources)/camvid"
$(FIGURES)/%.txt: | .venv/.dev
	@mkdir -p $(FIGURES)
	$(BIN)/python benchmarks/$*.py $(INPUT) > $@.part
	@mv $@.part $@ && cat $@

.NOTPARALLEL:

# Pins the Docker image's dependencies, except PyTorch and CUDA, which the Dockerfile pins for each build variant.
lock: .venv/.installed
	$(BIN)/pip install --quiet --dry-run --ignore-installed --report .venv/lock.json '.[pretrained,server]'
	$(BIN)/python -c 'import json; [print("{name}=={version}".format(**p["metadata"]).lower()) for p in json.load(open(".venv/lock.json"))["install"]]' \
		| grep -vE '^(segcore|torch|torchvision|triton|nvidia-.*|cuda-.*)==' | LC_ALL=C sort > requirements.lock
