name: Compatibility

on:
  workflow_dispatch:
  schedule:
    - cron: "23 3 1,15 * *"

permissions:
  contents: read

env:
  GH_TOKEN: ${{ github.token }}

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      tag: ${{ steps.plan.outputs.tag }}
    steps:
      - uses: actions/checkout@v6
      - run: make .tools/venv/ready
      - id: plan
        run: |
          matrix=$(.tools/venv/bin/python -m release matrix)
          tag=$(gh release view --json tagName --jq .tagName)
          printf 'matrix=%s\ntag=%s\n' "$matrix" "$tag" >> "$GITHUB_OUTPUT"

  torch:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    env:
      CELLS: ${{ matrix.cells }}
      UV_NO_CACHE: 1 # a runner's disk holds only one torch
      TAG: ${{ needs.plan.outputs.tag }}
    steps:
      - uses: actions/checkout@v6
        with:
          ref: ${{ needs.plan.outputs.tag }}
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" } # for the scripts; uv fetches the cell's own
      - run: python -m pip install --quiet --requirement release/requirements.txt
      - run: gh release download "$TAG" --pattern 'oneflash-*.whl' --dir dist
      - run: xargs python -m release compat <<< "$CELLS"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: cell-${{ strategy.job-index }}
          path: build-release/compat/*.json

  table:
    needs: [plan, torch]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      TAG: ${{ needs.plan.outputs.tag }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with: { pattern: cell-*, path: build-release/compat }
      - run: make .tools/venv/ready
      - run: .tools/venv/bin/python -m release table | tee compatibility.md >> "$GITHUB_STEP_SUMMARY"
      - run: gh release upload "$TAG" compatibility.md --clobber
