name: Release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch: # a nightly build of the chosen branch

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git python3-venv
      - uses: actions/checkout@v6
      - name: Fetch the tag's message, which the checkout drops
        run: |
          git config --global --add safe.directory "$PWD"
          git fetch --force --tags --depth=1
      - uses: mamba-org/setup-micromamba@v3
      - run: release/system-packages.sh
      - run: make release
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: |
            dist
            !dist/site

  gpu:
    needs: build
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with: { name: dist, path: dist }
      - run: release/gpu-runner/test-wheel.sh dist

  publish:
    needs: [build, gpu]
    if: ${{ !failure() && !cancelled() }} # also when there is no GPU runner
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with: { name: dist, path: dist }
      - run: make .tools/venv/ready
      - run: .tools/venv/bin/python -m release publish
        env:
          GH_TOKEN: ${{ github.token }}

  site:
    needs: publish
    if: ${{ !cancelled() && needs.publish.result == 'success' }}
    uses: ./.github/workflows/site.yml
    permissions:
      contents: read
      id-token: write
      pages: write
