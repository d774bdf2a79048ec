// What a drill found. The texts are whole sentences for people, and are not escaped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/difference.hpp"

namespace waypost::drill {

enum class Result : std::uint8_t { Exact, NotExact, CannotTell };

struct Findings {
  Result result = Result::CannotTell;
  std::string summary{};
  std::vector<std::int64_t> steps{};  // Those at which the unbroken job saved.
  std::size_t restarts = 0;

  // These four say where the job first went wrong, as far as that is known.
  std::optional<Path> run{};  // The real folder.
  std::optional<std::int64_t> step{};
  std::optional<std::int64_t> restarted_after{};  // The step of the last restart.
  std::vector<Change> differences{};              // `before` is the unbroken job's.

  std::vector<std::string> causes{};    // The likeliest comes first.
  std::vector<std::string> left_out{};  // Entries that differ between two unbroken trials.
  std::vector<std::string> warnings{};  // What the job printed.
  std::vector<std::string> output{};    // The last lines, if the job ended or hung.
  std::vector<std::string> notes{};     // What the drill did not cover.
};

}  // namespace waypost::drill
