name: Newest vLLM

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-vllm-newest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - name: Install a CPU build of torch, which make then keeps
        run: |
          pip install uv
          python -m venv .venv-vllm-newest
          uv pip install --python .venv-vllm-newest --torch-backend cpu torch==2.13.0
      - run: make test-vllm-newest
