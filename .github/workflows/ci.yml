name: ci
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    # The checks install Debian's packages. The image has the minimum Rust version, so that is what is tested.
    container: rust:1.95-bookworm
    env:
      CANDLE_METER_CACHE: /var/cache/candle-meter
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: actions/cache@v4
        with:
          path: /var/cache/candle-meter
          key: ci-${{ hashFiles('Cargo.lock') }}
          restore-keys: ci-
      - name: Install what the checks take for granted
        run: |
          apt-get -qq update
          apt-get -qq install -y python3-venv
          rustup component add clippy rustfmt
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
