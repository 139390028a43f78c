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
rm -f "$results"/{gate.json,gate.md,junit.xml,bencher.json,benchmark.json}
scratch=$(mktemp -d)
worktrees=()
# shellcheck disable=SC2329  # The trap calls it.
clean_up() {
  for ((index = ${#worktrees[@]} - 2; index >= 0; index -= 2)); do
    git -C "${worktrees[index]}" worktree remove --force --force "${worktrees[index + 1]}" 2>/dev/null || true
  done
  rm -rf "$scratch"
}
trap clean_up EXIT

resolve() {
  git rev-parse --verify --quiet --end-of-options "$1^{commit}"
}

# A CI checkout has only the head. A colon would have the fetch write to a branch.
fetched() {
  resolve "$1" || { [[ $1 != *:* ]] && git fetch --quiet --no-recurse-submodules --depth=1 -- origin "$1" && resolve FETCH_HEAD; }
}

# The commit that an event names may have more or fewer of other people's changes than the head has.
if [ "$GATE_BASE" = "${GATE_EVENT_BASE-${CI_MERGE_REQUEST_DIFF_BASE_SHA-$GATE_BASE}}" ]; then
  # A shallow clone hides a commit's parents from all but cat-file.
  read -r first second _ <<<"$(git cat-file commit HEAD | sed -n '/^$/q; s/^parent //p' | tr '\n' ' ')"
  case ${GITHUB_EVENT_NAME:-${CI_MERGE_REQUEST_EVENT_TYPE:-}} in
  pull_request | pull_request_target | merged_result | merge_train)
    if [ "$(resolve HEAD)" = "${GATE_EVENT_HEAD:-}" ]; then
      # The branch itself is checked out, and not its merge.
      [ "$(git rev-parse --is-shallow-repository)" = false ] ||
        git fetch --quiet --no-recurse-submodules --unshallow -- origin "$GATE_BASE" "$GATE_EVENT_HEAD"
      GATE_BASE=$(git merge-base HEAD "$(fetched "$GATE_BASE")")
    elif [ -n "$second" ] && [ "${GITHUB_EVENT_NAME:-}:$(resolve HEAD)" != "pull_request_target:${GITHUB_SHA:-}" ]; then
      GATE_BASE=$first
    fi
    ;;
  esac
fi
base=$(fetched "$GATE_BASE") || fail "the base is no commit here, and could not be fetched"
[ "$base" != "$(resolve HEAD)" ] || echo "::warning::The base is the commit that is checked out."

# Usage: check_out REPOSITORY COMMIT FOLDER
# Submodules come from this checkout's own, which has their commits or the right to fetch them.
check_out() {
  local mode commit path
  git -C "$1" worktree add --quiet --detach "$3" "$2" || fail "the base could not be checked out"
  worktrees+=("$1" "$3")
  while read -r -d '' mode _ commit path; do
    [ "$mode" = 160000 ] || continue
    if [ -e "$1/$path/.git" ]; then
      commit=$(cd "$1/$path" && fetched "$commit") || fail "the base's commit of a submodule could not be fetched"
      check_out "$1/$path" "$commit" "$3/$path"
    elif [ ! -d "$1/$path" ]; then
      git -C "$3" submodule update --quiet --init --recursive -- "$path" || fail "a submodule of the base could not be cloned"
    fi
  done < <(git -C "$3" ls-tree -r -z HEAD)
}
check_out "$(git rev-parse --show-toplevel)" "$base" "$scratch/base"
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

accepted=()
while read -r layer; do
  [ -z "$layer" ] || accepted+=("--accept=$layer")
done <<<"${GATE_ACCEPT:-}"

status=0
# shellcheck disable=SC2016  # The gate's own shell expands these.
"$program" gate --base 'cd "$BASE_FOLDER" && sh -ec "$GATE_COMMAND"' --head 'sh -ec "$GATE_COMMAND"' \
  ${GATE_PAIRS:+"--pairs=$GATE_PAIRS"} ${GATE_TIME_LIMIT:+"--time-limit=$GATE_TIME_LIMIT"} \
  ${GATE_THRESHOLD:+"--threshold=$GATE_THRESHOLD"} ${GATE_TIMEOUT:+"--timeout=$GATE_TIMEOUT"} \
  ${GATE_CONFIG:+"--config=$GATE_CONFIG"} ${GATE_BASELINE:+"--baseline=$GATE_BASELINE"} ${accepted[@]+"${accepted[@]}"} \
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
