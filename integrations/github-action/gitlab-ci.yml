# Add this to .gitlab-ci.yml. URL and REVISION are those of candle-meter in your Cargo.lock.
# A copy inside your repository, such as a submodule, needs `exclude = ["candle-meter"]` under [workspace].
gate:
  image: rust:1
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_SUBMODULE_STRATEGY: recursive
    GATE_BASE: $CI_MERGE_REQUEST_DIFF_BASE_SHA
    GATE_COMMAND: target/release/my-trainer --steps 20
    GATE_RESULTS: gate-results
  script:
    - git clone --quiet URL /tmp/candle-meter && git -C /tmp/candle-meter checkout --quiet REVISION
    - bash /tmp/candle-meter/integrations/github-action/gate.sh
  allow_failure:
    exit_codes: 3 # Inconclusive
  artifacts:
    when: always
    paths: [gate-results]
    reports:
      junit: gate-results/junit.xml
