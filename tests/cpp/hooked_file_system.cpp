#include "hooked_file_system.hpp"

#include <algorithm>

namespace waypost {

template <class Call>
auto HookedFileSystem::around(const char* name, const Path& path, const Call& call) {
  const auto notify = [&](const Hook& listener) {
    const std::lock_guard lock(mutex_);
    if (listener) {
      listener(name, path);
    }
  };
  if (gate) {
    gate(name, path);
  }
  notify(hook);
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
    notify(after);
  } else {
    auto result = call();
    notify(after);
    return result;
  }
}

class HookedFileSystem::HookedFile final : public File {
 public:
  HookedFile(HookedFileSystem& fs, Path path, std::unique_ptr<File> file)
      : fs_(fs), path_(std::move(path)), file_(std::move(file)) {}

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache cache) override {
    return fs_.around("read", path_, [&] {
      return file_->read_some(offset, into.first(std::min(into.size(), fs_.most_bytes)), cache);
    });
  }
  std::size_t write_some(std::uint64_t offset, std::span<const std::byte> bytes,
                         Cache cache) override {
    return fs_.around("write", path_, [&] {
      return file_->write_some(offset, bytes.first(std::min(bytes.size(), fs_.most_bytes)), cache);
    });
  }
  std::uint64_t size() override {
    return fs_.around("size", path_, [&] { return file_->size(); });
  }
  void allocate(std::uint64_t size_bytes) override {
    fs_.around("allocate", path_, [&] { file_->allocate(size_bytes); });
  }
  void copy_permissions(const Path& from) override { file_->copy_permissions(from); }
  void sync() override {
    fs_.around("sync", path_, [&] {
      if (!fs_.drops_sync || !fs_.drops_sync(path_)) {
        file_->sync();
      }
    });
  }
  bool is_cached(std::uint64_t offset, std::uint64_t size_bytes) override {
    return file_->is_cached(offset, size_bytes);
  }
  std::shared_ptr<std::byte> map() override {
    return fs_.around("map", path_, [&] { return file_->map(); });
  }

 private:
  HookedFileSystem& fs_;
  Path path_;
  std::unique_ptr<File> file_;
};

std::unique_ptr<File> HookedFileSystem::open(const Path& path, OpenMode mode) {
  auto file = around(mode == OpenMode::Read ? "open" : "create", path,
                     [&] { return base_.open(path, mode); });
  return std::make_unique<HookedFile>(*this, path, std::move(file));
}

std::unique_ptr<File> HookedFileSystem::create_replacement(const Path& path, const Path& replaced) {
  auto file = around("create", path, [&] { return base_.create_replacement(path, replaced); });
  return std::make_unique<HookedFile>(*this, path, std::move(file));
}

std::optional<FileInfo> HookedFileSystem::stat(const Path& path, Links links) {
  return around("stat", path, [&] { return base_.stat(path, links); });
}

std::vector<std::string> HookedFileSystem::list(const Path& directory) {
  return around("list", directory, [&] { return base_.list(directory); });
}

void HookedFileSystem::make_directory(const Path& path) {
  around("mkdir", path, [&] { base_.make_directory(path); });
}

void HookedFileSystem::rename(const Path& from, const Path& to, Overwrite overwrite) {
  around("rename", to, [&] { moves ? moves(from, to) : base_.rename(from, to, overwrite); });
}

void HookedFileSystem::remove(const Path& path) {
  around("remove", path, [&] { base_.remove(path); });
}

void HookedFileSystem::symlink(const Path& target, const Path& link) {
  around("symlink", link, [&] { base_.symlink(target, link); });
}

Path HookedFileSystem::read_link(const Path& link) {
  return around("readlink", link, [&] { return base_.read_link(link); });
}

void HookedFileSystem::sync_directory(const Path& path) {
  around("syncdir", path, [&] {
    if (!drops_sync || !drops_sync(path)) {
      base_.sync_directory(path);
    }
  });
}

std::unique_ptr<FileLock> HookedFileSystem::try_lock(const Path& path, std::uint64_t slot,
                                                     LockMode mode) {
  return around("lock", path, [&] {
    return fakes_locks ? std::make_unique<FileLock>() : base_.try_lock(path, slot, mode);
  });
}

}  // namespace waypost
