name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  workflow:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: docker://rhysd/actionlint:1.7.7

  # The targets of `make matrix`, side by side, and the other tests.
  matrix:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target:
          [test-core, test-cpu, test-cuda, test-rocm, test-launchers, test-example, compile-matrix]
        venv: [.venv]
        include:
          - { target: test-ascend, venv: .venv-ascend }
          - { target: test-vendors, venv: .venv-vendors }
          - { target: test-vendors FLASHINFER=0.7.8, venv: .venv-vendors }
          - { target: test-vllm, venv: .venv-vllm }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - name: Install a CPU build of torch, which make then keeps
        run: |
          pip install uv
          python -m venv ${{ matrix.venv }}
          uv pip install --python ${{ matrix.venv }} --torch-backend cpu torch==2.13.0
      - run: make ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: "${{ matrix.target }}", path: build/reports, if-no-files-found: ignore }

  versions:
    name: ${{ matrix.name }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: oldest
            python: "3.11"
            pins: >-
              torch==2.11.* triton==3.6.* transformers==5.25.0 numpy==1.26.* pluggy==1.6.*
          - { name: newest, python: "3.13", pins: "" }
    env:
      PINS: ${{ matrix.pins }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "${{ matrix.python }}" }
      - run: |
          pip install uv
          read -ra pins <<< "$PINS"
          uv pip install --system --torch-backend cpu --editable '.[transformers,plot]' \
            build hypothesis pytest pytest-xdist setuptools triton "${pins[@]}"
      - run: hal doctor
      - run: pytest -q -n auto

  # A self-hosted runner has torch for its chip, and never runs a pull request's code.
  device:
    name: ${{ matrix.driver }} on a GPU
    if: vars.HAL_GPU_RUNNER == 'true' && github.event_name == 'push'
    runs-on: [self-hosted, "${{ matrix.driver }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        driver: ${{ fromJSON(vars.HAL_GPU_DRIVERS || '["cuda"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: make test-device DRIVER=${{ matrix.driver }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: "device-${{ matrix.driver }}", path: build/reports }

  npu:
    name: ascend on an NPU
    if: vars.HAL_NPU_RUNNER == 'true' && github.event_name == 'push'
    runs-on: [self-hosted, ascend]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: make test-device DRIVER=ascend
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: device-ascend, path: build/reports }
