// Who may use a file: its owner, its group, its mode and its POSIX access control list (ACL).
#pragma once

#include <optional>
#include <string>

#include "io/descriptor.hpp"

namespace waypost {

// The permissions of one file, for passing on to the file that will replace it. At no moment may
// anyone but its writer read the new file who could not read the old one.
class Permissions {
 public:
  // Follows links. Returns nothing unless `path` leads to a regular file. Throws IoError.
  static std::optional<Permissions> of(const Path& path);

  // A mode that is safe whichever group the new file has. The file is to be created with it.
  mode_t mode_for_any_group() const;

  // Gives the new file as much of the old one's permissions as the system allows. Never fails.
  void apply_to(const Descriptor& file) const;

 private:
  Permissions(const struct stat& status, std::optional<std::string> acl);

  bool apply_acl_to(const Descriptor& file) const;

  uid_t owner_;
  gid_t group_;
  mode_t mode_;
  std::optional<std::string> acl_;  // Empty if the file has no ACL, and nothing if that is unknown.
};

}  // namespace waypost
