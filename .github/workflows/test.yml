name: Test

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git make python3-dev python3-venv
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # tests/test_stored.py runs the first release
      - run: git config --global --add safe.directory "$PWD"
      - uses: mamba-org/setup-micromamba@v3
      - name: Install nvcc
        run: |
          make .tools/venv/ready
          .tools/venv/bin/python -c 'from release import tools; print(tools.nvcc().parent)' >> "$GITHUB_PATH"
      - run: .ci/run
