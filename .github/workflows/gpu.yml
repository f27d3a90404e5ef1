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

  # Each job runs `selftest`, which fails where there is no GPU. The suite would use the emulator.
  checkout:
    name: The checkout, with the Ampere kernels' stand-ins
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: ./run-tests
      - run: .venv/bin/python -m aot_attention selftest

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
      - run: |
          python -m venv .venv
          .venv/bin/pip install "pip>=25.1" dist/*.whl
          .venv/bin/python -m aot_attention selftest
      - run: |
          .venv/bin/pip install --group test
          .venv/bin/python -m pytest --numprocesses=auto --maxprocesses=8
