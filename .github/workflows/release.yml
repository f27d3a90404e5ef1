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
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Check the tag, and choose the files that PyPI takes
        run: |
          version=${GITHUB_REF_NAME#v}
          if [ ! -f "dist/aot_attention-$version.tar.gz" ]; then
            echo "the tag $GITHUB_REF_NAME is not the version in pyproject.toml" >&2
            exit 1
          fi
          mkdir pypi
          cp "dist/aot_attention-$version.tar.gz" "dist/aot_attention-$version"-*.whl pypi
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: pypi
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
