#!/usr/bin/env bash
# Runs the formatters and linters, or with --fix lets the formatters rewrite the files.
set -euo pipefail
cd "$(dirname "$0")/.."
mapfile -t cpp < <(find include src cli python tests examples -name '*.cpp' -o -name '*.hpp' | sort)

if [[ ${1:-} == --fix ]]; then
  clang-format -i "${cpp[@]}"
  ruff check --quiet --fix-only .
  ruff format --quiet .
  exit
fi

clang-format --dry-run --Werror "${cpp[@]}"
ruff format --check .
ruff check .
mypy &  # It uses one core, so clang-tidy starts beside it.
types=$!
# The compile commands may be GCC's, with options that clang does not know.
tidy=(clang-tidy --quiet --extra-arg=-Wno-unknown-warning-option --extra-arg=-Qunused-arguments
  --extra-arg=-fno-caret-diagnostics)
# The build has no command for the fuzzers, nor for what uses LibTorch, whose headers are so slow
# that one file stands for all.
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
flags="-- -std=c++20 -Iinclude -Isrc -isystem $torch/include -isystem $torch/include/torch/csrc/api/include"
{
  # The check that is left out mistakes caffe2::Tensor, which is only declared, for ours.
  echo "--checks=-bugprone-forward-declaration-namespace examples/libtorch/train.cpp $flags"
  # One file for each folder, as the build has them.
  find build/release -path '*/Unity/*' -name '*.cxx' -not -path '*nanobind*' -printf '%p -p build/release\n'
  for file in tests/fuzz/*.cpp; do echo "$file $flags"; done
} | xargs -P "${JOBS:-2}" -L 1 "${tidy[@]}" --config-file=.clang-tidy
echo "clang-tidy found nothing"
wait $types
