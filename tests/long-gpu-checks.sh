#!/bin/sh
# The checks that need a GPU and several minutes: long-gpu-checks.sh [draws] [soak] [sanitizer]
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
[ $# -gt 0 ] || set -- draws soak sanitizer
# Naming `auto` makes pytest refuse a machine with no usable GPU, where it would otherwise pass.
"$python" -m pytest --collect-only --quiet --target auto tests/test_families.py >/dev/null

for check; do
  case $check in
  draws)
    ONEFLASH_TEST_DRAWS=8000 "$python" -m pytest -n auto --maxprocesses 12 -rP \
      -k 'not cpu and not auto' tests/test_random.py
    ;;
  soak)
    ONEFLASH_TEST_SOAK_CALLS=100000 "$python" -m pytest --target auto tests/test_soak.py
    ;;
  sanitizer)
    # Without torch's cache, each tensor is an allocation of its own.
    for tool in memcheck initcheck synccheck; do
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 ONEFLASH_TEST_GPU_TIMEOUT=300 \
        compute-sanitizer --tool $tool --error-exitcode 1 \
        "$python" -m pytest tests/test_families.py
    done
    ;;
  *)
    echo "the check is '$check', but must be draws, soak or sanitizer" >&2
    exit 2
    ;;
  esac
done
