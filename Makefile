PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --constraint constraints.txt

.PHONY: demo test test-slow quick quick-tests lint kaggle-env

demo: .venv/installed
	$(BIN)/plimsoll train

# The tests start about a hundred processes, and with PYTHONDONTWRITEBYTECODE each would compile the package again.
# xdist would leave the files with the fewest tests for last, and those have the longest ones.
test test-slow: .venv/installed-dev
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m '$(if $(filter test,$@),not slow,slow)'

# Side by side, since a first run of mypy takes as long as these tests.
quick: .venv/installed-dev
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint quick-tests

quick-tests: .venv/installed-dev
	$(BIN)/pytest --quiet @tests/quick.txt

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For `plimsoll kaggle rehearse --python .venv/kaggle/bin/python`.
kaggle-env: .venv/installed
	$(BIN)/python .ci/environment kaggle .venv/kaggle

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# After the package itself, because DeepSpeed's build looks for torch.
.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev,zero,qlora,fp8,eval,gguf,kaggle,minhash,tensorboard]'
	touch $@
