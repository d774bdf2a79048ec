#include "io/mount.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "io/crc32.hpp"
#include "io/descriptor.hpp"
#include "io/process.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// A file system that is not listed counts as shared, which costs only time.
bool is_local_disk(std::uint32_t magic) {
  constexpr std::uint32_t kZfs = 0x2FC12FC1;
  constexpr std::uint32_t kBcachefs = 0xCA451A4E;
  constexpr std::uint32_t kExfat = 0x2011BAB0;
  constexpr auto kLocal = std::to_array<std::uint32_t>(
      {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC,
       RAMFS_MAGIC, OVERLAYFS_SUPER_MAGIC, SQUASHFS_MAGIC, MSDOS_SUPER_MAGIC, kZfs, kBcachefs,
       kExfat});
  return std::ranges::find(kLocal, magic) != kLocal.end();
}

struct MountLine {
  std::string type;
  std::string source;
  std::string options;
};

MountLine find_mount_line(const std::string& device) {
  MountLine found;
  std::ifstream table("/proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::string field;
    std::istringstream(line) >> field >> field >> field;
    if (const std::size_t dash = line.find(" - "); field == device && dash != std::string::npos) {
      std::istringstream(line.substr(dash + 3)) >> found.type >> found.source >> found.options;
    }
  }
  return found;
}

bool has_locks_on_server(const MountLine& line) {
  const auto has = [&](const char* option) {
    return line.options.find(option) != line.options.npos;
  };
  return line.type.starts_with("nfs") && !has("nolock") &&
         (has("local_lock=none") || has("local_lock=flock"));
}

bool is_bucket(const MountLine& line) {
  constexpr std::array kPrograms = {"rclone", "gcsfuse",       "s3fs",      "goofys",  "geesefs",
                                    "drive",  "mountpoint-s3", "blobfuse2", "blobfuse"};
  return std::ranges::any_of(kPrograms, [&](const std::string& program) {
    return line.type == "fuse." + program || (line.type == "fuse" && line.source == program);
  });
}

}  // namespace

Mount mount_of(const Path& path) {
  struct statfs system {};
  struct stat status {};
  if (retrying([&] { return ::statfs(path.c_str(), &system); }) < 0 && errno == ENOENT &&
      path.has_relative_path()) {
    return mount_of(path.parent_path());
  }
  if (is_local_disk(static_cast<std::uint32_t>(system.f_type))) {
    return {};
  }
  ::stat(path.c_str(), &status);
  const std::string device = compose("{}:{}", major(status.st_dev), minor(status.st_dev));
  const MountLine line = find_mount_line(device);
  const std::uint32_t own_domain = crc32(bytes_of(compose("{} {}", this_boot(), device))) | 1U;
  return {true, line.type, has_locks_on_server(line) ? 0 : own_domain, is_bucket(line),
          !line.type.starts_with("nfs")};
}

// Each step serves another file system. A failure is left for the call that follows to report.
void revalidate_path(const Path& path) {
  // NFS forgets which names were absent from a folder when it opens that folder and finds it
  // changed.
  if (!Descriptor(path.parent_path(), O_RDONLY | O_DIRECTORY).valid() && errno == ENOENT &&
      path.has_relative_path()) {
    revalidate_path(path.parent_path());
  }
  // FUSE looks a name up anew only for a call that would create it. A folder can have no hard
  // link, so this one always fails after the lookup.
  ::linkat(AT_FDCWD, "/", AT_FDCWD, path.c_str(), 0);
  // sshfs renews its own copy of a file's size on opening, and the kernel renews its copy on
  // request.
  const Descriptor opened(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
  struct statx status {};
  ::statx(opened.number(), "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status);
}

}  // namespace waypost
