# shellcheck shell=bash
# Sourced from the project's root: installs tests/requirements.txt into the cache, if it is not there.

python_tools=${CANDLE_METER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/candle-meter}/python/bin
if ! cmp -s tests/requirements.txt "$python_tools/../requirements.txt"; then
  python3 -m venv --clear "$(dirname "$python_tools")"
  "$python_tools/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt
  cp tests/requirements.txt "$python_tools/.."
fi
