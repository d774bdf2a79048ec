#include "io/posix_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "io/descriptor.hpp"
#include "io/permissions.hpp"

namespace waypost {
namespace {

class PosixFile final : public File {
 public:
  PosixFile(Path path, Descriptor descriptor, int access)
      : path_(std::move(path)), descriptor_(std::move(descriptor)), access_(access) {}

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache cache) override {
    return transfer(offset, into, cache, "could not read", [&](int number) {
      return ::pread(number, into.data(), into.size(), static_cast<off_t>(offset));
    });
  }

  std::size_t write_some(std::uint64_t offset, std::span<const std::byte> bytes,
                         Cache cache) override {
    return transfer(offset, bytes, cache, "could not write", [&](int number) {
      return ::pwrite(number, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    });
  }

  std::uint64_t size() override { return static_cast<std::uint64_t>(status(descriptor_).st_size); }

  void allocate(std::uint64_t size_bytes) override {
    const auto length = static_cast<off_t>(size_bytes);
    if (retrying([&] { return ::fallocate(descriptor_.number(), 0, 0, length); }) < 0 &&
        !means_unsupported(errno)) {
      throw IoError(errno, path_, "could not reserve space");
    }
  }

  void copy_permissions(const Path& from) override {
    if (const auto permissions = Permissions::of(from)) {
      permissions->apply_to(descriptor_);
    }
  }

  // gcsfuse uploads a file when it is closed, and sshfs reports a failed write only to the
  // descriptor that made it. So each descriptor is flushed as well.
  void sync() override {
    if ((has_direct_ && !direct_->flush()) ||
        retrying([&] { return ::fdatasync(descriptor_.number()); }) < 0 || !descriptor_.flush()) {
      throw failure("could not sync");
    }
  }

  bool is_cached(std::uint64_t offset, std::uint64_t size_bytes) override {
    const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
    const std::uint64_t middle = (offset + size_bytes / 2) / page * page;
    void* probe = ::mmap(nullptr, page, PROT_READ, MAP_SHARED, descriptor_.number(),
                         static_cast<off_t>(middle));
    if (probe == MAP_FAILED) {
      return true;
    }
    unsigned char resident = 1;
    ::mincore(probe, page, &resident);
    ::munmap(probe, page);
    return (resident & 1U) != 0;
  }

  std::shared_ptr<std::byte> map() override {
    const std::uint64_t length = size();
    void* start = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                         descriptor_.number(), 0);
    if (start == MAP_FAILED) {
      throw IoError(errno, path_, "could not map");
    }
    return {static_cast<std::byte*>(start), [length](std::byte* at) { ::munmap(at, length); }};
  }

 private:
  struct stat status(const Descriptor& descriptor) const {
    struct stat result {};
    if (::fstat(descriptor.number(), &result) < 0) {
      throw IoError(errno, path_, "could not examine");
    }
    return result;
  }

  // The error of the call that has just failed. sshfs says EIO for a full disk, so ask the disk.
  IoError failure(const char* action) const {
    const int code = errno;
    struct statvfs disk {};
    const bool full = code == EIO && access_ != O_RDONLY &&
                      ::fstatvfs(descriptor_.number(), &disk) == 0 && disk.f_blocks > 0 &&
                      disk.f_bavail == 0;
    return {full ? ENOSPC : code, path_, action};
  }

  // O_DIRECT belongs to a descriptor, so direct I/O takes a second one.
  bool can_go_direct() {
    std::call_once(direct_once_, [&] {
      Descriptor direct(path_, access_ | O_DIRECT);
      if (direct.valid() && status(direct).st_ino == status(descriptor_).st_ino) {
        direct_.emplace(std::move(direct));
        has_direct_ = direct_works_ = true;
      }
    });
    return direct_works_;
  }

  template <class Call>
  std::size_t transfer(std::uint64_t offset, std::span<const std::byte> memory, Cache cache,
                       const char* action, const Call& call) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    const bool aligned = (offset | address | memory.size()) % kBlockBytes == 0;
    const bool direct = cache == Cache::Bypass && aligned && can_go_direct();
    ssize_t moved = call(direct ? direct_->number() : descriptor_.number());
    if (moved < 0 && direct && (errno == EFAULT || means_unsupported(errno))) {
      direct_works_ = false;
      moved = call(descriptor_.number());
    }
    if (moved < 0) {
      throw failure(action);
    }
    return static_cast<std::size_t>(moved);
  }

  Path path_;
  Descriptor descriptor_;
  int access_;
  std::once_flag direct_once_;
  std::optional<Descriptor> direct_;
  std::atomic<bool> has_direct_ = false;  // Whether `direct_` is set, for any thread to read.
  std::atomic<bool> direct_works_ = false;
};

}  // namespace

std::unique_ptr<File> open_posix_file(const Path& path, OpenMode mode) {
  const int access = mode == OpenMode::Read ? O_RDONLY : O_RDWR;
  const int creation = mode == OpenMode::Create   ? O_CREAT | O_EXCL
                       : mode == OpenMode::Update ? O_CREAT
                                                  : 0;
  Descriptor descriptor(path, access | creation);
  if (!descriptor.valid()) {
    throw IoError(errno, path, mode == OpenMode::Read ? "could not open" : "could not create");
  }
  return std::make_unique<PosixFile>(path, std::move(descriptor), access);
}

std::unique_ptr<File> create_posix_replacement(const Path& path, const Path& replaced) {
  const auto permissions = Permissions::of(replaced);
  if (!permissions) {
    return open_posix_file(path, OpenMode::Create);
  }
  // Whoever opens the file now can read all that is written later, so it must start out narrow.
  Descriptor descriptor(path, O_RDWR | O_CREAT | O_EXCL,
                        permissions->mode_for_any_group() | S_IRUSR | S_IWUSR);
  if (!descriptor.valid()) {
    throw IoError(errno, path, "could not create");
  }
  return std::make_unique<PosixFile>(path, std::move(descriptor), O_RDWR);
}

}  // namespace waypost
