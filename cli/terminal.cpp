#include "terminal.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "value/utf8.hpp"

namespace waypost::cli {
namespace {

bool wants_colour() {
  const char* off = std::getenv("NO_COLOR");
  return is_terminal(STDOUT_FILENO) && (off == nullptr || *off == '\0');
}

// East Asian characters and emoji take two columns.
std::size_t display_width(std::string_view text) {
  std::size_t width = 0;
  for (std::size_t at = 0; at < text.size();) {
    const char32_t c = next_code_point(text, at).value_or(U'?');
    const bool wide = (c >= 0x2E80 && c <= 0xD7A3) || (c >= 0xFF01 && c <= 0xFF60) || c >= 0x1F300;
    width += wide ? 2 : 1;
  }
  return width;
}

}  // namespace

bool is_terminal(int descriptor) {
  const char* terminal = std::getenv("TERM");
  return ::isatty(descriptor) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

std::string paint(std::string_view text, Colour colour) {
  static const bool enabled = wants_colour();
  static constexpr std::array kCodes = {0, 1, 2, 31, 32, 33};
  if (!enabled || colour == Colour::None || text.empty()) {
    return printable(text);
  }
  return compose("\x1b[{}m{}\x1b[0m", kCodes.at(static_cast<std::size_t>(colour)), printable(text));
}

void print_line(std::string_view line) {
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fputc('\n', stdout);
}

void print_error(std::string_view message) {
  std::fflush(stdout);
  std::fputs(compose("waypost: error: {}\n", message).c_str(), stderr);
}

std::string age_text(double seconds) {
  constexpr double kMinute = 60;
  constexpr double kHour = 60 * kMinute;
  constexpr double kDay = 24 * kHour;
  return seconds < 2 * kMinute ? compose("{:.0f} s", std::max(seconds, 0.0))
         : seconds < 2 * kHour ? compose("{:.0f} min", seconds / kMinute)
         : seconds < 2 * kDay  ? compose("{:.0f} h", seconds / kHour)
                               : compose("{:.0f} d", seconds / kDay);
}

std::string count_text(std::uint64_t count, std::string_view noun) {
  return compose("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string sparkline(std::span<const double> values, std::size_t most_characters) {
  const std::size_t width = std::min(values.size(), most_characters);
  std::vector<double> means(width);
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (std::size_t i = 0; i < width; ++i) {
    double count = 0;
    for (std::size_t j = i * values.size() / width; j < (i + 1) * values.size() / width; ++j) {
      if (std::isfinite(values[j])) {
        means[i] += (values[j] / 2 - means[i]) / ++count;  // Halved, so that nothing overflows.
      }
    }
    means[i] = count > 0 ? means[i] : std::nan("");
    low = std::fmin(low, means[i]);
    high = std::fmax(high, means[i]);
  }
  std::string line;
  for (const double mean : means) {
    const double level = high > low ? (mean - low) / (high - low) * 7 : 3;
    append_utf8(line, std::isnan(mean) ? U' ' : U'▁' + static_cast<char32_t>(std::lround(level)));
  }
  return line;
}

void Table::print() const {
  constexpr std::size_t kWidest = 100;  // One very long cell must not widen every row.
  constexpr std::size_t kShort = 20;
  std::vector<std::size_t> widths(alignments_.size());
  for (const auto& row : rows_) {
    bool last = true;
    for (std::size_t column = row.size(); column-- > 0;) {
      const std::size_t width = display_width(printable(row[column].text));
      const bool overhangs = last && alignments_[column] == 'l';  // It pushes nothing aside.
      widths[column] = std::max(widths[column], std::min(width, overhangs ? kShort : kWidest));
      last = last && width == 0;
    }
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::size_t width = display_width(printable(row[column].text));
      const std::string gap(widths[column] - std::min(width, widths[column]), ' ');
      const std::string text = paint(row[column].text, row[column].colour);
      line += alignments_[column] == 'r' ? gap + text : text + gap;
      line += widths[column] > 0 ? "  " : "";
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

}  // namespace waypost::cli
