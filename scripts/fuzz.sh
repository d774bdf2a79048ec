#!/usr/bin/env bash
# Fuzzes each parser for the given number of seconds; without one, for a short run with a fixed seed.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -n ${1:-} ]]; then
  length=(-max_total_time="$1")
else
  length=(-runs=20000 -seed=1)
  rm -rf build/fuzz/corpus
fi
python tests/fuzz/make_seeds.py build/fuzz/corpus
for format in ${FORMATS:-pickle zip legacy safetensors}; do
  [[ $format == pickle ]] && fuzzer=fuzz_pickle || fuzzer=fuzz_file
  log=build/fuzz/$format.log
  "build/fuzz/tests/fuzz/$fuzzer" "${length[@]}" -max_len=8192 -timeout=20 -malloc_limit_mb=256 \
    -artifact_prefix=build/fuzz/ "build/fuzz/corpus/$format" 2> "$log" || { tail -n 60 "$log"; exit 1; }
  echo "$format: $(tail -n 1 "$log")"
done
