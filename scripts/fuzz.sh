#!/usr/bin/env bash
# Fuzzes the parsers side by side, for the given number of seconds; without one, for a short run with a fixed seed.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -n ${1:-} ]]; then
  length=(-max_total_time="$1")
else
  length=(-runs=20000 -seed=1)
  rm -rf build/fuzz/corpus
fi
python tests/fuzz/make_seeds.py build/fuzz/corpus

fuzz() {
  local format=$1 fuzzer=fuzz_file log=build/fuzz/$1.log
  [[ $format != pickle ]] || fuzzer=fuzz_pickle
  "build/fuzz/tests/fuzz/$fuzzer" "${length[@]}" -max_len=8192 -timeout=20 -malloc_limit_mb=256 \
    -artifact_prefix=build/fuzz/ "build/fuzz/corpus/$format" 2> "$log" || { tail -n 60 "$log"; exit 1; }
  echo "$format: $(tail -n 1 "$log")"
}

started=()
for format in ${FORMATS:-pickle zip legacy safetensors}; do
  fuzz "$format" &
  started+=($!)
done
status=0
for pid in "${started[@]}"; do wait "$pid" || status=1; done
exit $status
