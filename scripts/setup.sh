#!/usr/bin/env bash
# Installs the environment of a make target.
# Usage: scripts/setup.sh [demo|dev|gpu|floors|newest-jax|maxtext-0.2.5|maxtext-0.2.7]      PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

name=${1:-demo}
maxtext_imports=tests/integration/requirements.txt
known_good=(--constraint constraints.txt)

use_venv() {
  venv=$1
  bash scripts/make_venv.sh "$venv"
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "$@"
}

# Installs only if the arguments, or a file that lists requirements, changed since the last time.
install() {
  local wanted stamp
  stamp=$venv/installed-$(cksum <<<"$*" | cut -d' ' -f1)
  wanted=$(cat pyproject.toml constraints.txt "$maxtext_imports" | cksum)
  if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Installing into $venv/: $*"
    pip_install "$@" || return # `set -e` does not hold under try_install's `if`.
    echo "$wanted" >"$stamp"
  fi
}

# For the compilers, which some platforms and registries lack. Usage: try_install WHAT CONSEQUENCE PIP_ARGUMENTS...
try_install() {
  local log=$venv/$1.log
  if ! install "${@:3}" "${known_good[@]}" --retries 1 >"$log" 2>&1; then
    echo "$1 could not be installed (see $log), so $2."
  fi
}

# Usage: install_maxtext VERSION TOKAMAX_VERSION
install_maxtext() {
  use_venv ".venv-maxtext-$1"
  install --editable ".[test]" "maxtext==$1" "tokamax==$2" --requirement "$maxtext_imports" "${known_good[@]}"
  sed -i.bak -f scripts/switch_maxtext.sed \
    "$venv"/lib/python3*/site-packages/maxtext/{layers/attention_op,kernels/attention/tokamax_ring_attention}.py
}

case $name in
demo)
  use_venv .venv
  install --editable . "${known_good[@]}"
  try_install libtpu "the tuner models the chip instead of compiling for it" "jax[tpu]"
  ;;
dev)
  use_venv .venv
  install --editable ".[dev]" "${known_good[@]}"
  try_install libtpu "the tests that compile for a TPU are skipped" "jax[tpu]"
  try_install ptxas "the tests that compile for a Hopper GPU are skipped" --editable ".[ptxas]"
  ;;
gpu)
  use_venv .venv-gpu
  install --editable ".[test,cuda]" "${known_good[@]}"
  ;;
floors)
  use_venv .venv-floors
  read -ra floors < <(sed -n '/^dependencies = /{s/.*\[//; s/[]",]//g; s/>=/==/g; p;}' pyproject.toml)
  install --editable ".[test]" "${floors[@]}"
  ;;
newest-jax)
  use_venv .venv-newest-jax
  install --editable ".[test]"
  pip_install --upgrade jax
  ;;
maxtext-0.2.5) install_maxtext 0.2.5 0.0.17 ;; # It cannot import tokamax 0.0.18.
maxtext-0.2.7) install_maxtext 0.2.7 0.0.18 ;;
*)
  echo "There is no environment named $name: see the top of $0." >&2
  exit 2
  ;;
esac
