// The file system that a path lies on, and getting past what this machine has cached of it.
#pragma once

#include <cstdint>
#include <string>

#include "waypost/errors.hpp"

namespace waypost {

// The defaults describe a local disk.
struct Mount {
  // Whether the files lie elsewhere, so that this machine's caches can be out of date.
  bool is_shared = false;
  // Of a shared mount, as in /proc/self/mountinfo: "nfs4", "fuse.sshfs".
  std::string type{};
  // File locks exclude each other only between mounts that have the same number here. It is 0
  // where the machine with the disk keeps the locks.
  std::uint32_t lock_domain = 0;
  // Whether it has caches that `revalidate` cannot get past, as a mounted bucket does.
  bool lags = false;
  // Whether a listing can be out of date until this machine touches the folder. On NFS it cannot.
  bool caches_listings = false;
};

// These two are what `real_file_system` does for `mount` and `revalidate`.
Mount mount_of(const Path& path);
void revalidate_path(const Path& path);

}  // namespace waypost
