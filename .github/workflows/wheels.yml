name: Wheels

on:
  pull_request:
    paths: [.ci/**, .github/**, build/**, runtime/native/**, CMakeLists.txt, pyproject.toml]
  push:
    branches: [main] # a tag's build can read only the caches of the main branch
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "pip>=25.1" && python -m pip install --group release
      - run: python -m build --sdist && twine check dist/*
      - uses: actions/upload-artifact@v7
        with:
          name: dist-sdist
          path: dist/*.tar.gz

  wheel:
    name: CUDA ${{ matrix.cuda }}, ${{ matrix.machine }}
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        cuda: [12, 13]
        machine: [x86_64, aarch64]
    runs-on: ${{ matrix.machine == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 90
    env:
      BUILD: cuda${{ matrix.cuda }}-${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "pip>=25.1" && python -m pip install --group builder --group release
      - uses: actions/download-artifact@v8
        with:
          name: dist-sdist
          path: sdist
      - id: kernels
        uses: actions/cache/restore@v5
        with:
          path: ${{ runner.temp }}/kernels
          key: kernels-${{ env.BUILD }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernels-${{ env.BUILD }}-
      - run: cibuildwheel --output-dir dist sdist/*.tar.gz
        env:
          CIBW_CONFIG_SETTINGS: kernels.cuda=${{ matrix.cuda }}
          # The container sees the runner's files under /host.
          AOT_ATTENTION_CACHE: /host${{ runner.temp }}/kernels
      - if: always()
        uses: actions/cache/save@v5
        with:
          path: ${{ runner.temp }}/kernels
          key: ${{ steps.kernels.outputs.cache-primary-key }}
      - run: .ci/audit-wheels dist/*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ env.BUILD }}
          path: dist/*.whl
