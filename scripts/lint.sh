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
mypy
# The compile commands may be GCC's, with options that clang does not know.
tidy=(clang-tidy --quiet --extra-arg=-Wno-unknown-warning-option --extra-arg=-Qunused-arguments
  --extra-arg=-fno-caret-diagnostics)
printf '%s\n' "${cpp[@]}" | grep '\.cpp$' | grep -v '/libtorch/' |
  xargs -P "${JOBS:-2}" -n 1 "${tidy[@]}" -p build/release
# The build has no command for what uses LibTorch. Its headers are slow, so one file stands for all.
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
# The check that is left out mistakes caffe2::Tensor, which is only declared, for ours.
"${tidy[@]}" --header-filter='include/waypost/' --checks=-bugprone-forward-declaration-namespace \
  examples/libtorch/train.cpp -- \
  -std=c++20 -Iinclude -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include"
echo "clang-tidy found nothing"
