# Add this to .gitlab-ci.yml. It takes candle-meter to be a submodule in candle-meter/.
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
    - bash candle-meter/integrations/github-action/gate.sh
  allow_failure:
    exit_codes: 3 # Inconclusive
  artifacts:
    when: always
    paths: [gate-results]
    reports:
      junit: gate-results/junit.xml
