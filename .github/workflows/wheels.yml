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
      - run: .ci/sdist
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
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    timeout-minutes: 90
    env:
      BUILD: cuda${{ matrix.cuda }}-${{ matrix.machine }}
      PYTHON: /opt/python/cp311-cp311/bin/python # The one abi3 wheel serves 3.10 and later.
      AOT_ATTENTION_CACHE: /tmp/kernels
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          name: dist-sdist
          path: sdist
      - id: kernels
        uses: actions/cache/restore@v5
        with:
          path: /tmp/kernels
          key: kernels-${{ env.BUILD }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernels-${{ env.BUILD }}-
      - run: .ci/wheel ${{ matrix.cuda }} sdist/*.tar.gz
      - if: always()
        uses: actions/cache/save@v5
        with:
          path: /tmp/kernels
          key: ${{ steps.kernels.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ env.BUILD }}
          path: dist/*.whl
