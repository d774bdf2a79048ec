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
printf '%s\n' "${cpp[@]}" | grep '\.cpp$' |
  xargs -P "${JOBS:-2}" -n 1 clang-tidy -p build/release --quiet \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-Qunused-arguments --extra-arg=-fno-caret-diagnostics
echo "clang-tidy found nothing"
