#!/usr/bin/env bash
# Makes a virtual environment unless it exists, finding or fetching Python 3.12 or later first.
# Usage: scripts/make_venv.sh FOLDER      PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$1

is_usable() {
  "$1" -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

installed_python() {
  local candidate
  for candidate in python3 python3.{12..15} "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.*/bin/python3 \
    .tools/python/*/bin/python3 .tools/conda/bin/python3; do
    if is_usable "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

fetch_with_uv() {
  python3 -m pip install --quiet --upgrade --target .tools/uv uv &&
    UV_HTTP_RETRIES=0 .tools/uv/bin/uv python install --no-bin --install-dir .tools/python 3.12
}

fetch_with_conda() {
  local tool
  for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
      "$tool" create --yes --quiet --prefix "$PWD/.tools/conda" --override-channels --channel conda-forge python=3.12
      return
    fi
  done
  return 1
}

fail() {
  echo "$1" >&2
  exit 1
}

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1 || ! is_usable "$venv/bin/python"; then
  if [[ -n ${PYTHON:-} ]]; then
    is_usable "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.12 or later with the venv module."
  elif ! PYTHON=$(installed_python); then
    echo "No Python 3.12 or later is installed. Fetching one into .tools/."
    fetch_with_uv || fetch_with_conda || true
    PYTHON=$(installed_python) || fail "Could not fetch Python. Install 3.12 or later, or set PYTHON to one."
  fi
  "$PYTHON" -m venv --clear "$venv"
fi
