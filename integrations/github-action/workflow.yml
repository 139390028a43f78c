# Copy this to .github/workflows/gate.yml. OWNER is whose candle-meter it is on GitHub, and REVISION
# is the commit of it that your Cargo.lock has.
# A copy inside your repository, such as a submodule, needs `exclude = ["candle-meter"]` under [workspace].
name: gate
on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
      - id: gate
        uses: OWNER/candle-meter/integrations/github-action@REVISION
        with:
          command: target/release/my-trainer --steps 20
      - if: always() && steps.gate.outputs.results
        uses: actions/upload-artifact@v4
        with:
          name: gate
          path: ${{ steps.gate.outputs.results }}
