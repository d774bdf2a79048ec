#include "ops/drill/output.hpp"

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <string_view>

namespace waypost::drill {
namespace {

constexpr std::size_t kLastLines = 20;
constexpr std::size_t kMostWarnings = 50;
constexpr std::size_t kLongestLine = 600;

std::string cut_short(std::string_view line) {
  return std::string(line.substr(0, kLongestLine)) + (line.size() > kLongestLine ? "..." : "");
}

// Returns an empty text for a line that is no warning.
std::string_view warning_in(std::string_view line) {
  for (const std::string_view mark : {" UserWarning: ", "waypost: warning: "}) {
    if (const std::size_t at = line.find(mark); at != line.npos) {
      return line.substr(at + mark.size());
    }
  }
  return {};
}

// Returns an empty text for a line that does not begin as in "[rank1]: ValueError: too large".
std::string_view error_in(std::string_view line) {
  if (const std::size_t end = line.find("]: "); line.starts_with("[rank") && end != line.npos) {
    line.remove_prefix(end + 3);
  }
  const std::string_view name = line.substr(0, line.find(':'));
  const bool is_exception =
      name.find(' ') == name.npos &&
      (name.ends_with("Error") || name.ends_with("Exception") || name == "StopIteration");
  return is_exception ? line : std::string_view();
}

}  // namespace

Output read_output(const Path& file) {
  Output output;
  std::ifstream stream(file, std::ios::binary);
  for (std::string whole; std::getline(stream, whole);) {
    // A progress bar redraws its line, and only the last drawing counts.
    std::string_view line = whole;
    line = line.substr(0, line.find_last_not_of("\r ") + 1);
    line.remove_prefix(line.rfind('\r') + 1);
    if (line.empty()) {
      continue;
    }
    const std::string warning = cut_short(warning_in(line));
    if (!warning.empty() && output.warnings.size() < kMostWarnings &&
        std::ranges::find(output.warnings, warning) == output.warnings.end()) {
      output.warnings.push_back(warning);
    }
    if (output.first_error.empty()) {
      output.first_error = cut_short(error_in(line));
    }
    if (output.last_lines.size() == kLastLines) {
      output.last_lines.erase(output.last_lines.begin());
    }
    output.last_lines.push_back(cut_short(line));
  }
  return output;
}

}  // namespace waypost::drill
