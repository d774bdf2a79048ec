#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

#include "io/descriptor.hpp"
#include "io/durable.hpp"
#include "io/file_system.hpp"
#include "io/heartbeat.hpp"
#include "io/posix_file.hpp"

namespace waypost {
namespace {

template <class Call>
void checked(const Path& path, const char* action, const Call& call) {
  if (retrying_by_path(call) < 0) {
    throw IoError(errno, path, action);
  }
}

// Turns the result of a std::filesystem call into that of a system call.
int status_from(const std::error_code& error) {
  errno = error.value();
  return error ? -1 : 0;
}

class PosixLock final : public FileLock {
 public:
  PosixLock(Descriptor descriptor, std::uint64_t slot)
      : descriptor_(std::move(descriptor)), slot_(slot) {}
  ~PosixLock() override { descriptor_.lock_byte(F_UNLCK, slot_); }

 private:
  Descriptor descriptor_;
  std::uint64_t slot_;
};

class PosixFileSystem final : public FileSystem {
 public:
  std::unique_ptr<File> open(const Path& path, OpenMode mode) override {
    return open_posix_file(path, mode);
  }

  std::unique_ptr<File> create_replacement(const Path& path, const Path& replaced) override {
    return create_posix_replacement(path, replaced);
  }

  std::optional<FileInfo> stat(const Path& path, Links links) override {
    struct stat status {};
    const int flags = links == Links::Resolve ? 0 : AT_SYMLINK_NOFOLLOW;
    if (retrying_by_path([&] { return ::fstatat(AT_FDCWD, path.c_str(), &status, flags); }) < 0) {
      if (errno == ENOENT || errno == ENOTDIR) {
        return std::nullopt;
      }
      throw IoError(errno, path, "could not examine");
    }
    const FileType type = S_ISREG(status.st_mode)   ? FileType::Regular
                          : S_ISDIR(status.st_mode) ? FileType::Directory
                          : S_ISLNK(status.st_mode) ? FileType::Symlink
                                                    : FileType::Other;
    return FileInfo{type, static_cast<std::uint64_t>(status.st_size),
                    status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec, status.st_dev,
                    status.st_ino};
  }

  std::vector<std::string> list(const Path& directory) override {
    std::vector<std::string> names;
    checked(directory, "could not list", [&] {
      names.clear();
      std::error_code error;
      for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
           entry.increment(error)) {
        names.push_back(entry->path().filename());
      }
      return status_from(error);
    });
    return names;
  }

  void make_directory(const Path& path) override {
    checked(path, "could not create the folder", [&] { return ::mkdir(path.c_str(), 0777); });
  }

  void rename(const Path& from, const Path& to, Overwrite overwrite) override {
    checked(to, "could not rename a file to its final name", [&] {
      if (overwrite == Overwrite::No) {
        const int result =
            ::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE);
        if (result == 0 || !means_unsupported(errno)) {
          return result;
        }
        revalidate(to);  // NFS and FUSE lack the flag.
        if (stat(to, Links::Keep)) {
          errno = EEXIST;
          return -1;
        }
      }
      return ::rename(from.c_str(), to.c_str());
    });
  }

  void remove(const Path& path) override {
    if (retrying_by_path([&] { return std::remove(path.c_str()); }) < 0 && errno != ENOENT) {
      throw IoError(errno, path, "could not remove");
    }
  }

  void symlink(const Path& target, const Path& link) override {
    checked(link, "could not link", [&] { return ::symlink(target.c_str(), link.c_str()); });
  }

  Path read_link(const Path& link) override {
    Path target;
    checked(link, "could not read the link", [&] {
      std::error_code error;
      target = std::filesystem::read_symlink(link, error);
      return status_from(error);
    });
    return target;
  }

  void sync_directory(const Path& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
    if (!directory.valid()) {
      throw IoError(errno, path, "could not open the folder");
    }
    // Network file systems that commit names at once answer EINVAL.
    if (retrying([&] { return ::fsync(directory.number()); }) < 0 && errno != EINVAL) {
      throw IoError(errno, path, "could not sync the folder");
    }
  }

  std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t slot, LockMode mode) override {
    const bool shared = mode == LockMode::Shared;
    Descriptor descriptor(path, (shared ? O_RDONLY : O_RDWR) | O_CREAT);
    if (!descriptor.valid()) {
      throw IoError(errno, path, "could not open the lock file");
    }
    if (descriptor.lock_byte(shared ? F_RDLCK : F_WRLCK, slot)) {
      return std::make_unique<PosixLock>(std::move(descriptor), slot);
    }
    if (errno == EAGAIN || errno == EACCES) {
      return nullptr;
    }
    throw IoError(errno, path, "could not lock");
  }

  std::optional<std::uint64_t> free_bytes(const Path& directory) override {
    std::error_code error;
    const auto space = std::filesystem::space(directory, error);
    // Some FUSE mounts give every size as zero.
    return error || space.capacity == 0 ? std::nullopt : std::optional(space.available);
  }

  LockState lock_state(const Path& path, std::uint64_t first_slot, std::uint64_t count) override {
    const Descriptor descriptor(path, O_RDONLY | O_NONBLOCK);
    struct flock range {};
    range.l_type = F_WRLCK;
    range.l_whence = SEEK_SET;
    range.l_start = static_cast<off_t>(first_slot);
    range.l_len = static_cast<off_t>(count);
    if (!descriptor.valid() ||
        retrying([&] { return ::fcntl(descriptor.number(), F_OFD_GETLK, &range); }) < 0) {
      return LockState::Unknown;
    }
    return range.l_type == F_UNLCK   ? LockState::Free
           : range.l_type == F_RDLCK ? LockState::Shared
                                     : LockState::Exclusive;
  }

  Mount mount(const Path& path) override { return mount_of(path); }
  void revalidate(const Path& path) override { revalidate_path(path); }

  bool touch(const Path& path) override {
    if (::utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0 || errno == ENOENT) {
      return true;
    }
    // Over sshfs only the owner may set a time, and some servers let nobody. A write sets it too.
    const Path hidden = scratch_path(path / "touch", Scratch::Catalog);
    if (Descriptor(hidden, O_WRONLY | O_CREAT | O_EXCL).valid()) {
      return ::unlink(hidden.c_str()) == 0;
    }
    const Descriptor file(path, O_WRONLY);
    return file.valid() && ::pwrite(file.number(), "\n", 1, 0) == 1;
  }

  void inherit_permissions(const Path& directory) override {
    struct stat parent {};
    if (::stat(directory.parent_path().c_str(), &parent) == 0) {
      ::chmod(directory.c_str(), parent.st_mode & ALLPERMS);
    }
  }

  std::unique_ptr<FileLock> keep_touching(const Path& path) override {
    return start_heartbeat(*this, path);
  }
};

}  // namespace

FileSystem& real_file_system() {
  static auto* const instance = new PosixFileSystem;  // Outlives saves that finish during exit.
  return *instance;
}

bool means_unsupported(int code) {
  constexpr int kKernelNotSupported = 524;  // ENOTSUPP, which some cluster file systems leak.
  return code == ENOSYS || code == EOPNOTSUPP || code == EINVAL || code == EPERM ||
         code == ENOLCK || code == kKernelNotSupported;
}

bool means_weak_file_system(int code) {
  return means_unsupported(code) || code == EXDEV || code == ESPIPE;
}

}  // namespace waypost
