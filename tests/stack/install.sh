# shellcheck shell=bash
# Sourced from the project's root: puts the servers and tools of this tier into the cache, if they are
# not there, and on PATH. It changes nothing in the system.

stack=${CANDLE_METER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/candle-meter}/stack

install_stores() {
  local apt=$stack/apt mirror options
  # shellcheck disable=SC2016  # It is apt's own syntax.
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$' ||
    echo http://deb.debian.org/debian/)
  mkdir -p "$apt"/{lists/partial,cache,none}
  touch "$apt/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
  options=(-qq -o "Dir::Etc::sourcelist=$apt/sources.list" -o "Dir::Etc::sourceparts=$apt/none"
    -o "Dir::State::lists=$apt/lists" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt/cache"
    -o "APT::Sandbox::User=$(id -un)")
  apt-get "${options[@]}" update
  (cd "$apt" && apt-get "${options[@]}" download victoria-metrics prometheus promtool)
  for package in "$apt"/*.deb; do dpkg-deb -x "$package" "$stack/debian"; done
  rm -r "$apt"
}

if ! cmp -s tests/stack/install.sh "$stack/install.sh"; then
  rm -rf "$stack"
  install_stores
  micromamba create --quiet -y -p "$stack/conda" -c conda-forge openmpi=5 docker-compose
  # Apart from Open MPI, whose programs have the same names.
  micromamba create --quiet -y -p "$stack/mpich" -c conda-forge mpich
  npm install --silent --ignore-scripts --prefix "$stack/npm" @grafana/schema@13.2 typescript@5
  cp tests/stack/install.sh "$stack"
fi
export PATH=$PATH:$stack/debian/usr/bin:$stack/conda/bin:$stack/npm/node_modules/.bin
export MPICH_BIN=$stack/mpich/bin
