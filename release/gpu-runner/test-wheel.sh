#!/bin/sh
# Runs the GPU tests against the Linux wheel of a release: test-wheel.sh DIST
set -eu
dist=$(realpath "${1:?give the folder of a release}")
cd "$(dirname "$0")/../.."
unset ONEFLASH_LIBRARY PYTHONPATH
python3 -m venv --clear --upgrade-deps build-gpu
build-gpu/bin/pip install --quiet --group test "$dist"/oneflash-*_"$(uname -m)".whl
build-gpu/bin/oneflash doctor
# Naming `auto` makes pytest refuse a machine with no usable GPU, where it would otherwise pass.
build-gpu/bin/python -m pytest --collect-only --quiet --target auto tests/test_dense.py >/dev/null
build-gpu/bin/python -m pytest -n auto --maxprocesses 6 -m 'not install'
