#include "io/permissions.hpp"

#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "io/file_system.hpp"

namespace waypost {
namespace {

constexpr const char* kAclAttribute = "system.posix_acl_access";
constexpr auto kSameOwner = static_cast<uid_t>(-1);
constexpr auto kSameGroup = static_cast<gid_t>(-1);

bool means_no_acl(int code) { return code == ENODATA || means_unsupported(code); }

std::optional<std::string> read_acl(const Path& path) {
  std::string acl(XATTR_SIZE_MAX, '\0');
  const ssize_t size = retrying_by_path(
      [&] { return ::getxattr(path.c_str(), kAclAttribute, acl.data(), acl.size()); });
  if (size < 0) {
    return means_no_acl(errno) ? std::optional<std::string>("") : std::nullopt;
  }
  acl.resize(static_cast<std::size_t>(size));
  return acl;
}

bool change_owner(const Descriptor& file, uid_t owner, gid_t group) {
  return retrying([&] { return ::fchown(file.number(), owner, group); }) == 0;
}

}  // namespace

Permissions::Permissions(const struct stat& status, std::optional<std::string> acl)
    : owner_(status.st_uid),
      group_(status.st_gid),
      mode_(status.st_mode & ACCESSPERMS),
      acl_(std::move(acl)) {}

std::optional<Permissions> Permissions::of(const Path& path) {
  struct stat status {};
  if (retrying_by_path([&] { return ::stat(path.c_str(), &status); }) < 0) {
    // A link that leads nowhere, or out of reach, can be replaced all the same.
    if (errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == EACCES) {
      return std::nullopt;
    }
    throw IoError(errno, path, "could not examine");
  }
  if (!S_ISREG(status.st_mode)) {
    return std::nullopt;
  }
  return Permissions(status, read_acl(path));
}

// Under another group, people move between "group" and "others", so each class gets only what both
// had. An ACL may shut out anyone, so then neither gets anything.
mode_t Permissions::mode_for_any_group() const {
  const mode_t common = acl_ == "" ? (mode_ >> 3U) & mode_ & S_IRWXO : 0;
  return (mode_ & S_IRWXU) | (common << 3U) | common;
}

// A new file may have inherited an ACL from its folder, which the old file did not have.
bool Permissions::apply_acl_to(const Descriptor& file) const {
  if (!acl_) {
    return false;
  }
  return acl_->empty()
             ? ::fremovexattr(file.number(), kAclAttribute) == 0 || means_no_acl(errno)
             : ::fsetxattr(file.number(), kAclAttribute, acl_->data(), acl_->size(), 0) == 0;
}

void Permissions::apply_to(const Descriptor& file) const {
  const struct stat created = file.status();
  // Some mounts accept a new group and ignore it, so the result is looked at.
  const bool has_group = created.st_gid == group_ ||
                         (change_owner(file, kSameOwner, group_) && file.status().st_gid == group_);
  const mode_t mode = has_group && apply_acl_to(file) ? mode_ : mode_for_any_group();
  retrying([&] { return ::fchmod(file.number(), mode); });
  if (created.st_uid != owner_) {  // This comes last, since only the owner may do the rest.
    change_owner(file, owner_, kSameGroup);
  }
}

}  // namespace waypost
