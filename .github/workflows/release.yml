name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/checks.yml

  gpu:
    uses: ./.github/workflows/gpu.yml # builds the wheels, then tests them

  publish:
    needs: [checks, gpu]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write # the release page
      id-token: write # PyPI's trusted publishing
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: .ci/choose-uploads "$GITHUB_REF_NAME"
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: _skbuild/pypi
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
