# shellcheck shell=bash
# Sourced: installs the CUDA toolkit into the cache if it is not there, and sets up a build with it.

cache=${CANDLE_METER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/candle-meter}
prefix=$cache/cuda-13.0

if [ ! -e "$prefix/.installed" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "The CUDA toolkit is installed with micromamba, which is not on PATH." >&2
    exit 2
  fi
  rm -rf "$prefix"
  micromamba create --quiet -y -p "$prefix" -c conda-forge cuda-version=13.0 cuda-nvcc-tools \
    cuda-nvcc-dev_linux-64 cuda-nvvm-impl cuda-cudart-dev cuda-nvrtc-dev cuda-driver-dev \
    libcublas-dev libcurand-dev
  touch "$prefix/.installed"
fi

toolkit=$prefix/targets/x86_64-linux
export PATH=$prefix/bin:$PATH
export NVCC=${NVCC:-$prefix/bin/nvcc}
export CUDA_ROOT=$toolkit CUDA_HOME=$toolkit CUDA_PATH=$toolkit
export LIBRARY_PATH=$toolkit/lib:$toolkit/lib/stubs
export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-90}
export CUDAFORGE_THREADS=${CUDAFORGE_THREADS:-$(nproc)}
if [ -n "${SIMULATED_CUDA:-}" ]; then
  # The simulated driver runs no kernel, and generating their code takes ten minutes. Such a build
  # would not work on a real card, so it stays apart from those that are packed for one. It shares
  # the other checks' debug build, and optimises only the crates that launch kernels or draw weights.
  export NVCC_APPEND_FLAGS=-fdevice-syntax-only CARGO_TARGET_DIR=$cache/target
  profile=()
  for crate in cudarc simulated-cuda candle-meter candle-meter-record bert-trainer rand_chacha; do
    profile+=(--config "profile.dev.package.$crate.opt-level=2")
  done
  programs=$CARGO_TARGET_DIR/debug
else
  export CARGO_TARGET_DIR=$cache/target-cuda
  profile=(--release)
  # shellcheck disable=SC2034  # The scripts that source this use it.
  programs=$CARGO_TARGET_DIR/release
fi

# Every command selects the same packages: another selection would change the features of candle's
# build dependencies, and its kernels would be compiled again.
cuda_cargo() {
  local command=$1 feature=$2
  shift 2
  cargo "$command" "${profile[@]}" --locked --workspace --exclude transformers-examples --no-default-features \
    --features "cuda-checks/$feature" "$@"
}
