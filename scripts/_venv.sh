# Sourced by the scripts here: makes or reuses .venv, and installs the project into it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# Usage: prepare_venv EXTRAS
prepare_venv() {
  local extras=$1 stamp
  if [ ! -x "$venv/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
      { echo "Python 3.10 or later is needed: name it in PYTHON" >&2; exit 2; }
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  stamp=$venv/.installed-$extras-$(cksum <"$root/pyproject.toml" | cut -d' ' -f1)
  [ -e "$stamp" ] && return
  # The two onnxruntime wheels overwrite each other, so one that is there stays. The GPU one also runs on the CPU.
  if ! "$venv/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("onnxruntime"))'; then
    if [ "$(uname -sm)" = "Linux x86_64" ]; then extras=$extras,gpu; else extras=$extras,cpu; fi
  fi
  echo "Installing [$extras] into .venv. The first time, this takes a few minutes." >&2
  "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "${root}[$extras]" >&2
  touch "$stamp"
}
