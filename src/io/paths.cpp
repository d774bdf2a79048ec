#include "io/file_system.hpp"
#include "value/messages.hpp"

namespace waypost {

Path absolute_path(const Path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    fail<UsageError>("{} is not a path", quote_path(path));
  }
  // Not lexically_normal: "link/.." is not the folder that holds the link.
  Path absolute;
  for (const Path& part : std::filesystem::absolute(path)) {
    if (!part.empty() && part != ".") {
      absolute /= part;
    }
  }
  return absolute;
}

}  // namespace waypost
