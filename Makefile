PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Without CANN, torch_npu breaks `import torch`, so it gets an environment of its own.
ASCEND := .venv-ascend
VLLM := .venv-vllm
VENDORS := .venv-vendors
# The release that vLLM pins. For another: make test-vendors FLASHINFER=0.7.8
FLASHINFER := 0.7.6.post1
OLDEST_TRITON := 3.6.0

REPORTS := build/reports
DRIVER := cuda
report = "$(abspath $(REPORTS))/$(1)"
kit = conformance --driver $(1) --json $(call report,$(1)$(2).json) \
	--junit $(call report,$(1)$(2).xml) $(KIT_ARGS)
emulated = TRITON_INTERPRET=1 PYTHONPATH=tests $(BIN)/hal $(call kit,$(1)) --device cpu \
	--preload quick_interpreter

.PHONY: matrix support test-core test-cpu test-cuda test-example test-device compile-models
.PHONY: test-launchers
.PHONY: demo test test-rocm test-ascend test-vllm test-vllm-newest test-vendors compile-matrix format

demo: $(INSTALLED)
	$(BIN)/hal generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat \
		--prompt "What is the capital of France?" --prompt "Name three kinds of cheese."

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_ARGS)

# `make test` without the kit's cases, which `make matrix` runs too.
test-core: override PYTEST_ARGS += --ignore tests/contract/test_kit.py
test-core: test

matrix: test-cpu test-cuda test-rocm test-ascend test-vendors test-launchers test-example compile-models

test-cpu: $(INSTALLED) | $(REPORTS)
	$(BIN)/hal $(call kit,cpu)

test-cuda: $(INSTALLED) | $(REPORTS)
	$(call emulated,cuda) --one-dtype

test-rocm: $(INSTALLED) | $(REPORTS)
	$(call emulated,rocm) --quick
	$(BIN)/pytest -q --driver rocm tests/contract/test_built_in.py $(PYTEST_ARGS)
	$(BIN)/pytest -q --driver rocm tests/pool -k rocm $(PYTEST_ARGS)

test-ascend: export LD_LIBRARY_PATH := $(CURDIR)/$(ASCEND)/placeholders
test-ascend: $(ASCEND)/installed | $(REPORTS)
	PYTHONPATH=tests $(ASCEND)/bin/hal $(call kit,ascend) --device cpu --one-dtype \
		--preload ascend.plugin
	$(ASCEND)/bin/pytest -q --driver ascend --model-sized tests/contract/test_built_in.py \
		tests/ascend $(PYTEST_ARGS)
	$(ASCEND)/bin/pytest -q --driver ascend tests/pool -k ascend $(PYTEST_ARGS)

# From its wheel, in a folder outside the checkout.
test-example: $(INSTALLED) | $(REPORTS)
	set -e; away=$$(mktemp -d); trap 'rm -r "$$away"' EXIT; cd "$$away"; \
	cp -r "$(CURDIR)/examples/vendor-driver" source; \
	export PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$$away/site"; \
	python -m pip wheel --quiet --no-index --no-build-isolation ./source; \
	python -m pip install --quiet --no-index --target site ./*.whl; \
	hal $(call kit,example) --quick; \
	hal conformance --driver cpu --only merge@example-merge --only merging@example-merge

# On a machine with the chip, whose Python has torch and hal's other needs. It uses no network.
test-device: | $(REPORTS)
	rm -rf build/site
	$(PYTHON) tests/offline_install.py build/site
	PYTHONPATH=build/site:$$PYTHONPATH $(PYTHON) -m hal $(call kit,$(DRIVER),-device)

support: $(INSTALLED)
	$(BIN)/python benchmarks/support_table.py $(wildcard $(REPORTS)/*.json)

# Without bytecode, each of the many processes would compile vLLM again.
test-vllm: $(VLLM)/installed
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(VLLM)/bin/pytest -q tests/vllm_plugin $(PYTEST_ARGS)

# In an environment of its own. The tests lift the plugin's refusal of other releases.
test-vllm-newest:
	$(PYTHON) -m venv $(VLLM)-newest
	$(VLLM)-newest/bin/python tests/vllm_plugin/install.py vllm
	touch $(VLLM)-newest/installed
	HAL_TEST_ANY_VLLM=1 $(MAKE) test-vllm VLLM=$(VLLM)-newest

test-vendors: $(VENDORS)/installed $(VENDORS)/flashinfer-$(FLASHINFER)/installed
	PYTHONPATH="$(CURDIR)/$(VENDORS)/flashinfer-$(FLASHINFER)" \
		$(VENDORS)/bin/pytest -q tests/vendors $(PYTEST_ARGS)

# With the newest Triton, which the environment has, and the oldest.
test-launchers: $(INSTALLED) .venv/triton-$(OLDEST_TRITON)/installed
	$(BIN)/pytest -q tests/launchers $(PYTEST_ARGS)
	PYTHONPATH="$(CURDIR)/.venv/triton-$(OLDEST_TRITON)" $(BIN)/pytest -q tests/launchers $(PYTEST_ARGS)

compile-models: $(INSTALLED)
	$(BIN)/python benchmarks/compile_matrix.py --models

compile-matrix: $(INSTALLED)
	$(BIN)/python benchmarks/compile_matrix.py

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(REPORTS):
	mkdir -p $@

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/triton-%/installed: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) triton==$*
	touch $@

$(ASCEND)/installed: pyproject.toml tests/ascend/placeholders.py
	$(PYTHON) -m venv $(ASCEND)
	$(ASCEND)/bin/pip install --quiet --editable '.[ascend,transformers]' \
		torch-npu==2.13.0 hypothesis pytest
	$(ASCEND)/bin/python tests/ascend/placeholders.py $(ASCEND)/placeholders
	touch $@

$(VLLM)/installed: pyproject.toml tests/vllm_plugin/install.py tests/vllm_plugin/cpu_host/pyproject.toml
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python tests/vllm_plugin/install.py
	touch $@

# What FlashInfer's Python imports, without the gigabytes of CUDA libraries that it requires.
# Likewise one of NIXL's two builds, which also runs without a GPU.
$(VENDORS)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENDORS)
	$(VENDORS)/bin/pip install --quiet --editable . torch==2.13.0 'triton>=3.6' pytest \
		apache-tvm-ffi==0.1.11 click einops ninja nvidia-ml-py requests tabulate tqdm
	$(VENDORS)/bin/pip install --quiet --no-deps nixl==1.5.2 nixl-cu12==1.5.2
	touch $@

# Each release has a folder of its own, so that they share the environment.
$(VENDORS)/flashinfer-%/installed: | $(VENDORS)/installed
	$(VENDORS)/bin/pip install --quiet --no-deps --upgrade --target $(@D) flashinfer-python==$*
	touch $@
