#!/usr/bin/env bash
# `make setup`: makes .venv with Python 3.11 or later, and installs the package with the accelerator's extra.
set -euo pipefail
cd "$(dirname "$0")/.."

make_venv() {
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    # Debian and Ubuntu ship Python without ensurepip, which venv needs.
    if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" -m venv .venv
      return
    fi
  done
  echo "Found no Python 3.11 or later that can make an environment, so uv will fetch one." >&2
  uv=$(command -v uv || echo .uv/bin/uv)
  [ -x "$uv" ] || python3 -m pip install --quiet --target .uv uv
  "$uv" venv --quiet --seed --allow-existing --python 3.12 .venv
}

[ -x .venv/bin/pip ] || make_venv

stamp=.venv/.extra
installed=$(cat "$stamp" 2>/dev/null || echo cpu)
extra=${EXTRA:-}
if [ -z "$extra" ]; then
  extra=$installed
  [ "$extra" != cpu ] || [ -e .venv/.chosen ] || extra=$(.venv/bin/python -m pdisco_jax.runtime.hardware)
fi
case $extra in
  cpu | cuda12 | cuda13 | tpu) ;;
  *) echo "error: EXTRA is $extra. Choose from cpu, cuda12, cuda13, tpu." >&2 && exit 1 ;;
esac
if [ "$installed" != cpu ] && [ "$installed" != "$extra" ]; then
  echo "error: .venv has $installed, whose libraries would clash with $extra's. Delete .venv first." >&2
  exit 1
fi

if [ "$installed" != "$extra" ] || [ ! "$stamp" -nt pyproject.toml ]; then
  echo "Installing with the extra $extra. For another, run make setup EXTRA=NAME." >&2
  .venv/bin/python -m pip install --quiet --editable ".[dev,$extra]"
  echo "$extra" >"$stamp"
fi
[ -z "${EXTRA:-}" ] || touch .venv/.chosen
