// Wording shared by errors and warnings.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "waypost/errors.hpp"

namespace waypost {

std::string compose_from(fmt::string_view format, fmt::format_args args);

// This is fmt::format with its machinery compiled in one file only, which halves the build.
template <class... Args>
std::string compose(fmt::format_string<Args...> format, Args&&... args) {
  return compose_from(format, fmt::make_format_args(args...));
}

template <class E, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(compose(format, std::forward<Args>(args)...));
}

// Passes a message to the warning handler. Safe from any thread.
void warn(const std::string& message);

// Gives each distinct warning once. For one thread at a time.
class OnceWarner {
 public:
  void operator()(const std::string& message) {
    if (given_.insert(message).second) {
      warn(message);
    }
  }

 private:
  std::set<std::string> given_;
};

// Escapes control characters and invalid UTF-8, so that text from a file is safe on a terminal.
std::string printable(std::string_view text);

// These make the text printable and put it in quotes. `quote` also cuts very long text short.
std::string quote(std::string_view text);
inline std::string quote_path(const Path& path) { return "'" + printable(path.native()) + "'"; }

// Quotes a path for a command that the reader is to paste into a shell. The result is printable.
std::string quote_argument(const Path& path);

// As in "1.49 GB".
std::string size_text(std::uint64_t bytes);

// Lists the first few names, as in "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> names);

}  // namespace waypost
