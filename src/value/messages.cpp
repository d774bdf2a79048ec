#include "value/messages.hpp"

#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <mutex>
#include <system_error>

#include "value/utf8.hpp"

namespace waypost {
namespace {

struct Warnings {
  std::mutex mutex;
  std::function<void(const std::string&)> handler;
};

Warnings& warnings() {
  // Never destroyed: background saves may warn while the process exits.
  static auto* const instance = [] {
    pthread_atfork([] { warnings().mutex.lock(); }, [] { warnings().mutex.unlock(); },
                   [] { warnings().mutex.unlock(); });
    return new Warnings;
  }();
  return *instance;
}

std::string describe_failure(int code, const Path& path, const std::string& action,
                             const std::string& remedy) {
  std::string text = action + ": " + std::generic_category().message(code);
  if (!remedy.empty()) {
    text += ". " + remedy;
  } else if (code == ENOSPC && path.native().starts_with("/dev/shm/waypost-")) {
    text += " (delete some keys, or enlarge /dev/shm; in Docker, with --shm-size)";
  } else if (code == ENOSPC || code == EDQUOT) {
    text += " (free some space, or keep fewer checkpoints)";
  } else if (code == EACCES || code == EROFS) {
    text += " (check the permissions, or choose another folder)";
  }
  return text;
}

bool moves_the_cursor(char32_t c) {
  const bool bidirectional = (c >= 0x202A && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
  return c < 0x20 || (c >= 0x7F && c < 0xA0) || bidirectional;
}

}  // namespace

std::string compose_from(fmt::string_view format, fmt::format_args args) {
  return fmt::vformat(format, args);
}

IoError::IoError(int code, Path path, std::string action, std::string remedy)
    : Error(describe_failure(code, path, action, remedy) + ": " + quote_path(path)),
      code_(code),
      path_(std::move(path)),
      action_(std::move(action)),
      remedy_(std::move(remedy)) {}

std::string IoError::reason() const { return describe_failure(code_, path_, action_, remedy_); }

void set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::lock_guard lock(warnings().mutex);
  warnings().handler = std::move(handler);
}

void warn(const std::string& message) {
  const std::lock_guard lock(warnings().mutex);
  if (warnings().handler) {
    warnings().handler(message);
  } else {
    std::fprintf(stderr, "waypost: warning: %s\n", message.c_str());
  }
}

std::string printable(std::string_view text) {
  std::string safe;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t start = at;
    const auto c = next_code_point(text, at);
    const std::string_view bytes = text.substr(start, at - start);
    if (c && !moves_the_cursor(*c) && !is_surrogate(*c)) {
      safe += bytes;
      continue;
    }
    for (const char byte : bytes) {
      safe += compose("\\x{:02x}", static_cast<unsigned char>(byte));
    }
  }
  return safe;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  return "'" + printable(text.substr(0, kLongest)) + (text.size() > kLongest ? "...'" : "'");
}

std::string quote_argument(const Path& path) {
  // A shell reads the escapes that `printable` writes only within $'...'.
  const bool has_escapes = printable(path.native()) != path.native();
  std::string text;
  for (const char each : path.native()) {
    if (each == '\'') {
      text += has_escapes ? R"(\')" : R"('\'')";
    } else if (each == '\\' && has_escapes) {
      text += R"(\\)";
    } else {
      text += each;
    }
  }
  return (has_escapes ? "$'" : "'") + printable(text) + "'";
}

std::string size_text(std::uint64_t bytes) {
  auto size = static_cast<double>(bytes);
  for (const char* unit : {"B", "kB", "MB", "GB", "TB", "PB"}) {
    if (size < 999.5) {
      return compose("{:.3g} {}", size, unit);
    }
    size /= 1000;
  }
  return compose("{:.3g} EB", size);
}

std::string quote_some(std::span<const std::string> names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 8);
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    text += (i == 0 ? "" : ", ") + quote(names[i]);
  }
  if (shown < names.size()) {
    text += compose(" and {} more", names.size() - shown);
  }
  return names.empty() ? "nothing" : text;
}

}  // namespace waypost
