name: Checks

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's libraries

jobs:
  test:
    name: Lint, types and tests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - id: kernels
        uses: actions/cache/restore@v5
        with:
          path: ~/.cache/aot-attention
          key: development-kernels-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: development-kernels-
      - run: .ci/run
      # Whatever a failed or cancelled build left in the cache is whole, so it is kept too.
      - if: always()
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/aot-attention
          key: ${{ steps.kernels.outputs.cache-primary-key }}

  versions:
    name: The ${{ matrix.group }} frameworks
    needs: test # for its kernels
    strategy:
      fail-fast: false
      matrix:
        include:
          - { group: oldest, python: "3.11" }
          - { group: newest, python: "3.13" }
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache/restore@v5
        with:
          path: ~/.cache/aot-attention
          key: development-kernels-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: development-kernels-
      - run: .ci/versions ${{ matrix.group }}

  workflows:
    name: Lint the workflows
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: docker://rhysd/actionlint:1.7.12
