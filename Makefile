PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Without CANN, torch_npu breaks `import torch`, so it gets an environment of its own.
ASCEND := .venv-ascend
VLLM := .venv-vllm
VENDORS := .venv-vendors

.PHONY: demo test test-rocm test-ascend test-vllm test-vendors compile-matrix format

demo: $(INSTALLED)
	$(BIN)/hal generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat \
		--prompt "What is the capital of France?" --prompt "Name three kinds of cheese."

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_ARGS)

test-rocm: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 8 --driver rocm tests/contract $(PYTEST_ARGS)

test-ascend: $(ASCEND)/installed
	LD_LIBRARY_PATH=$(CURDIR)/$(ASCEND)/placeholders $(ASCEND)/bin/pytest -q \
		--driver ascend --model-sized tests/contract tests/ascend $(PYTEST_ARGS)

# Without bytecode, each of the many processes would compile vLLM again.
test-vllm: $(VLLM)/installed
	PYTHONDONTWRITEBYTECODE= $(VLLM)/bin/pytest -q tests/vllm_plugin $(PYTEST_ARGS)

test-vendors: $(VENDORS)/installed
	$(VENDORS)/bin/pytest -q tests/vendors $(PYTEST_ARGS)

compile-matrix: $(INSTALLED)
	$(BIN)/python benchmarks/compile_matrix.py

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(ASCEND)/installed: pyproject.toml tests/ascend/placeholders.py
	$(PYTHON) -m venv $(ASCEND)
	$(ASCEND)/bin/pip install --quiet --editable '.[ascend,transformers]' \
		torch==2.13.0 torch-npu==2.13.0 hypothesis pytest
	$(ASCEND)/bin/python tests/ascend/placeholders.py $(ASCEND)/placeholders
	touch $@

$(VLLM)/installed: pyproject.toml tests/vllm_plugin/install.py
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python tests/vllm_plugin/install.py
	touch $@

# FlashInfer's Python, without the gigabytes of CUDA libraries that it requires.
$(VENDORS)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENDORS)
	$(VENDORS)/bin/pip install --quiet --editable '.[triton]' torch==2.13.0 pytest \
		apache-tvm-ffi click einops ninja nvidia-ml-py requests tabulate tqdm
	$(VENDORS)/bin/pip install --quiet --no-deps flashinfer-python==0.7.8
	touch $@
