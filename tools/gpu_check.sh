#!/bin/bash
# Builds in place, then runs the CUDA tests, compute-sanitizer and the benchmarks, with no network.
# Exits with 0 only if the kernels ran on a card and no check failed. See docs/cuda.md.
set -u
if [ $# -ne 1 ]; then
  echo "usage: $0 LOG_FOLDER" >&2
  exit 2
fi
mkdir -p -- "$1" && out=$(realpath -- "$1") && cd "$(dirname "$0")/.." || exit 2
rm -f "$out"/{build,tests,memcheck,racecheck,initcheck,benchmarks}.log "$out/benchmarks.json"
: >"$out/summary.txt" || exit 2

# Each stage must end by its share of the total, so time that one saves goes to the next.
total=${RCNN_OPS_GPU_SECONDS:-570}
build_ends=$((total * 30 / 100)) checks_end=$((total * 70 / 100))
test_processes=$((($(nproc) + 1) / 2))
export PYTHONUNBUFFERED=1
pytest=(python -m pytest -q -rfEs --tb=short --color=no -p no:cacheprovider)

# by DEADLINE COMMAND...: stops the command, and its children, at DEADLINE seconds from the start.
by() {
  local left=$(($1 - SECONDS))
  timeout --kill-after=5 $((left > 0 ? left : 1)) "${@:2}" </dev/null
}

note() { printf '%-11s %s\n' "$1" "$2" >>"$out/summary.txt"; }

# verdict STEP STATUS [DETAIL]: notes a command's result, and fails if it did.
verdict() {
  case $2 in
    0) note "$1" "passed after $SECONDS s${3:+: $3}" ;;
    124 | 137) note "$1" "FAILED: killed or out of time after $SECONDS s" ;;
    *) note "$1" "FAILED with status $2${3:+: $3}" ;;
  esac
  return "$2"
}

# pytest exits with 0 when it skips everything, so its closing lines must count a pass.
pytest_verdict() {
  local counts
  counts=$(grep -E '^[0-9]+ (passed|failed|skipped|deselected|error).* in [0-9]' "$out/$1.log" |
    grep -oE '[0-9]+ (passed|failed|skipped|error)' |
    awk '{ n[$2] += $1 } END { print n["passed"] + 0 " passed, " n["failed"] + n["error"] \
      " failed, " n["skipped"] + 0 " skipped" }')
  if [ "$2" = 0 ] && [[ $counts == '0 passed'* ]]; then
    note "$1" "FAILED: no test ran"
  else
    verdict "$1" "$2" "$counts"
  fi
}

finish() {
  if grep -q FAILED "$out/summary.txt"; then note result FAILED; else note result passed; fi
  cat "$out/summary.txt"
  echo "The logs are in $out"
  ! grep -q FAILED "$out/summary.txt"
  exit
}

build() {
  by $build_ends python setup.py build_ext --inplace &&
    by $build_ends python -c '
import rcnn_ops
print(rcnn_ops.build_info())
assert rcnn_ops.build_info()["cuda_loaded"], "built without CUDA: is nvcc on PATH?"'
}

# The files that have CUDA tests: the core ops first, and whole models last.
test_files() {
  grep -oE '^tests/[^:]+\.py' "$1" | awk '!seen[$0]++ {
    print (/test_(nms|roi_|box_iou|box_coder|match)/ ? 0 : /rcnn|training/ ? 2 : 1), $0 }' |
    sort | cut -d' ' -f2
}

# After an illegal address every CUDA call of a process fails, so each file gets its own.
run_tests() {
  local logs file missing status=0
  logs=$(mktemp -d)
  by $checks_end "${pytest[@]}" --collect-only -m cuda >"$logs/collected" 2>&1 || status=$?
  for file in $(test_files "$logs/collected"); do
    while [ "$(jobs -rp | wc -l)" -ge $test_processes ]; do wait -n; done
    {
      by $checks_end "${pytest[@]}" -m cuda "$file" || note "$file" "FAILED with status $?"
    } >"$logs/${file//\//-}.log" 2>&1 &
  done
  wait
  { grep -v '^tests/.*::' "$logs/collected"; tail -v -n +1 "$logs"/*.log; } >"$out/tests.log" 2>&1
  rm -r "$logs"
  grep -q '^tests/.*FAILED' "$out/summary.txt" && status=1
  pytest_verdict tests $status
  missing=$(grep -oP "^SKIPPED.*could not import '\K\w+" "$out/tests.log" | sort -u | paste -sd" ")
  [ -z "$missing" ] || note skipped "the tests that need $missing"
}

# sanitize TOOL OPTION...
sanitize() {
  local log=$out/$1.log status
  if ! command -v compute-sanitizer >/dev/null; then
    note "$1" "not run: compute-sanitizer is not on PATH"
    return
  fi
  # Without torch's cache each tensor is an allocation of its own, whose bounds the tool knows.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 by $checks_end compute-sanitizer --tool "$@" \
    --error-exitcode 99 --target-processes application-only --launch-timeout 0 \
    --show-backtrace device "${pytest[@]}" -m "cuda and sanitize" >"$log" 2>&1
  status=$?
  if grep -q 'Error: Device not supported' "$log"; then
    note "$1" "not run: compute-sanitizer refuses this card"
  elif grep -qE '(ERROR|RACECHECK) SUMMARY: [1-9]' "$log"; then
    note "$1" "FAILED: $(grep -oE '[A-Z]+ SUMMARY: [1-9].*' "$log" | head -1)"
  else
    pytest_verdict "$1" $status
  fi
}

if ! by $build_ends python -c '
import torch
print(torch.cuda.get_device_name(), "with torch", torch.__version__)' >"$out/build.log" 2>&1; then
  note card "FAILED: torch finds no GPU"
  finish
fi
note card "$(tail -1 "$out/build.log")"

build >>"$out/build.log" 2>&1
verdict build $? || finish

(
  export OMP_NUM_THREADS=2
  # Our kernels are in the namespace rcnn. initcheck must see every kernel, since torch's write
  # our inputs. Tests provoke API errors, such as running out of memory, on purpose.
  sanitize memcheck --port 49152 --kernel-name kns=rcnn --padding 256 --report-api-errors no &
  sanitize racecheck --port 49252 --kernel-name kns=rcnn &
  sanitize initcheck --port 49352 &
  (run_tests)
  wait
)

by "$total" python -m benchmarks --device cuda --json --peers torch.compile \
  >"$out/benchmarks.json" 2>"$out/benchmarks.log"
verdict benchmarks $?
finish
