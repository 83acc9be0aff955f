#!/usr/bin/env bash
# `make setup`: makes .venv with the Python of .python-version, and installs the package with the accelerator's extra.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(cat .python-version)

# The first argument is a Python, and the second a module that it must have.
is_right_python() {
  "$1" -c "import sys, $2; sys.exit(not sys.version.startswith('$version.'))" >/dev/null 2>&1
}

make_venv() {
  for python in ${PYTHON:-python$version python3}; do
    # Debian and Ubuntu ship Python without ensurepip, which venv needs.
    if is_right_python "$python" ensurepip; then
      "$python" -m venv .venv
      return
    fi
  done
  echo "Found no Python $version that can make an environment, so uv will fetch one." >&2
  uv=$(command -v uv || echo .uv/bin/uv)
  # From another folder, since pyenv would look here for the very version that is missing.
  [ -x "$uv" ] || (target=$PWD/.uv && cd / && python3 -m pip install --quiet --target "$target" uv)
  "$uv" venv --quiet --seed --allow-existing --python "$version" .venv
}

[ -x .venv/bin/pip ] || make_venv
if ! is_right_python .venv/bin/python pip; then
  echo "error: .venv does not have Python $version. Delete it, and run make setup again." >&2
  exit 1
fi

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
