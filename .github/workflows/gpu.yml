name: GPU

# Never on pull requests, whose code would run on the self-hosted machine.
on:
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  wheels:
    uses: ./.github/workflows/wheels.yml

  checkout:
    name: The checkout, with the Ampere kernels' stand-ins
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/gpu

  wheel:
    name: The CUDA ${{ matrix.cuda }} wheel
    needs: wheels
    strategy:
      fail-fast: false
      matrix:
        cuda: [12, 13]
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          name: dist-cuda${{ matrix.cuda }}-x86_64
          path: dist
      - run: .ci/gpu dist/*.whl

  versions:
    name: The ${{ matrix.group }} torch and CuPy
    strategy:
      fail-fast: false
      matrix:
        group: [oldest, newest]
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # These groups have JAX for the CPU alone: its CUDA libraries and torch 2.4's conflict.
      - run: .ci/versions ${{ matrix.group }} tests/adapters tests/runtime -k 'not jax'
