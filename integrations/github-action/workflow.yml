# Copy this to .github/workflows/gate.yml. It takes candle-meter to be a submodule in candle-meter/.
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
          submodules: true
      - id: gate
        uses: ./candle-meter/integrations/github-action
        with:
          command: target/release/my-trainer --steps 20
      - if: always() && steps.gate.outputs.results
        uses: actions/upload-artifact@v4
        with:
          name: gate
          path: ${{ steps.gate.outputs.results }}
