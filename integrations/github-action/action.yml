name: candle-meter gate
description: Builds the base and the head, and fails if a layer has become slower.

inputs:
  command:
    description: A shell command that trains for a few steps. It runs in each of the two checkouts.
    required: true
  build:
    description: A shell command that builds it, once in each.
    default: cargo build --release
  base:
    description: The commit to compare with. For a pull request, the default stands for the commit that it is merged into.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
  config:
    description: A TOML file of thresholds and budgets.
  baseline:
    description: A file of counts that have no noise.
  threshold:
    description: The percentage that counts as slower; 5 if neither this nor the config says.
  accept:
    description: New or replaced layers whose time is meant, one on each line.
  timeout:
    description: When a command counts as hung.
    default: 10m
  pairs:
    description: The most pairs of processes to run.
    default: "200"
  time-limit:
    description: How long the pairs may take.
    default: 3m
  fail-on-inconclusive:
    description: Whether a run that was too noisy to tell fails the job.
    default: "false"
  program:
    description: An installed candle-meter. With none, the action builds its own.

outputs:
  verdict:
    description: pass, regression or inconclusive.
    value: ${{ steps.gate.outputs.verdict }}
  results:
    description: A folder with gate.json, gate.md, junit.xml, bencher.json and benchmark.json.
    value: ${{ steps.gate.outputs.results }}

runs:
  using: composite
  steps:
    # Inputs go through the environment. Written into the script, they would be code.
    - id: gate
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/gate.sh"
      env:
        GATE_COMMAND: ${{ inputs.command }}
        GATE_BUILD: ${{ inputs.build }}
        GATE_BASE: ${{ inputs.base }}
        GATE_EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        GATE_EVENT_HEAD: ${{ github.event.pull_request.head.sha }}
        GATE_ACCEPT: ${{ inputs.accept }}
        GATE_CONFIG: ${{ inputs.config }}
        GATE_BASELINE: ${{ inputs.baseline }}
        GATE_THRESHOLD: ${{ inputs.threshold }}
        GATE_TIMEOUT: ${{ inputs.timeout }}
        GATE_PAIRS: ${{ inputs.pairs }}
        GATE_TIME_LIMIT: ${{ inputs.time-limit }}
        GATE_FAIL_ON_INCONCLUSIVE: ${{ inputs.fail-on-inconclusive }}
        GATE_PROGRAM: ${{ inputs.program }}
