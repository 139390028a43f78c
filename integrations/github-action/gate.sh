#!/usr/bin/env bash
# Builds the commit GATE_BASE beside this checkout, and gates the checkout against it. action.yml says
# what each GATE_* variable means. Only GATE_COMMAND and GATE_BUILD are ever run.
set -euo pipefail

fail() {
  echo "error: $1" >&2
  printf '## candle-meter: error\n\nThere is no verdict: %s.\n' "$1" >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
  exit 2
}
# Status 1 must mean a regression, and nothing else.
trap 'fail "a command of the action failed"' ERR

[ -n "${GATE_COMMAND:-}" ] || fail "no command is given"
[ -n "${GATE_BASE:-}" ] || fail "no base is given, and this event has none"
[[ $GATE_COMMAND != *"$PWD/"* && $GATE_COMMAND != *GITHUB_WORKSPACE* ]] ||
  fail "the command names this checkout, so the base would run the head's program: use a relative path"
results=${GATE_RESULTS:-$(mktemp -d "${RUNNER_TEMP:-/tmp}/candle-meter.XXXXXX")}
mkdir -p "$results"
scratch=$(mktemp -d)
trap 'git worktree remove --force --force "$scratch/base" 2>/dev/null || true; rm -rf "$scratch"' EXIT

resolve() {
  git rev-parse --verify --quiet --end-of-options "$1^{commit}"
}

# A CI checkout has only the head. A colon would have the fetch write to a branch.
if ! base=$(resolve "$GATE_BASE"); then
  if [[ $GATE_BASE == *:* ]] || ! git fetch --quiet --depth=1 -- origin "$GATE_BASE"; then
    fail "the base is no commit here, and could not be fetched"
  fi
  base=$(resolve FETCH_HEAD)
fi
[ "$base" != "$(resolve HEAD)" ] || echo "::warning::The base is the commit that is checked out."
git worktree add --quiet --detach "$scratch/base" "$base"
[ ! -f "$scratch/base/.gitmodules" ] || git -C "$scratch/base" submodule update --quiet --init --recursive
BASE_FOLDER=$scratch/base/$(git rev-parse --show-prefix)
export BASE_FOLDER GATE_COMMAND

program=${GATE_PROGRAM:-}
if [ -z "$program" ]; then
  cargo install --quiet --locked --path "$(dirname "$0")/../../sdk/cli" --root "$scratch" || fail "candle-meter did not build"
  program=$scratch/bin/candle-meter
fi

# In one target folder the second build would replace the first, and the head be compared with itself.
unset CARGO_BUILD_TARGET_DIR
export CARGO_TARGET_DIR=target
build=${GATE_BUILD-cargo build --release}
(cd "$BASE_FOLDER" && sh -ec "$build") || fail "the base did not build"
sh -ec "$build" || fail "the head did not build"

status=0
# shellcheck disable=SC2016  # The gate's own shell expands these.
"$program" gate --base 'cd "$BASE_FOLDER" && sh -ec "$GATE_COMMAND"' --head 'sh -ec "$GATE_COMMAND"' \
  ${GATE_PAIRS:+"--pairs=$GATE_PAIRS"} ${GATE_TIME_LIMIT:+"--time-limit=$GATE_TIME_LIMIT"} \
  ${GATE_THRESHOLD:+"--threshold=$GATE_THRESHOLD"} ${GATE_TIMEOUT:+"--timeout=$GATE_TIMEOUT"} \
  ${GATE_CONFIG:+"--config=$GATE_CONFIG"} ${GATE_BASELINE:+"--baseline=$GATE_BASELINE"} \
  --also="json=$results/gate.json" --also="markdown=$results/gate.md" --also="junit=$results/junit.xml" \
  --also="bencher=$results/bencher.json" --also="github-benchmark=$results/benchmark.json" || status=$?

case $status in
0) verdict=pass ;;
1) verdict=regression ;;
3) verdict=inconclusive ;;
*) fail "the log of this step says why" ;;
esac
cat "$results/gate.md" >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
printf 'verdict=%s\nresults=%s\n' "$verdict" "$results" >>"${GITHUB_OUTPUT:-/dev/null}"
if [ $verdict = inconclusive ] && [ "${GATE_FAIL_ON_INCONCLUSIVE:-true}" = false ]; then
  echo "::warning::The gate was inconclusive, so a slowdown may have gone unseen."
  exit 0
fi
exit $status
