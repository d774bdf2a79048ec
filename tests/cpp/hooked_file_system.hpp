// A file system with hooks around each call, which may log it, hold it up or make it fail.
#pragma once

#include <functional>
#include <mutex>

#include "io/file_system.hpp"

namespace waypost {

class HookedFileSystem final : public FileSystem {
 public:
  // Takes the operation's name and its path; for a rename, the new one.
  using Hook = std::function<void(const std::string&, const Path&)>;

  explicit HookedFileSystem(FileSystem& base = real_file_system()) : base_(base) {}

  // Before each call, and after each that succeeded; one call at a time.
  Hook hook;
  Hook after;
  // Before `hook`, on any number of threads at once, so that blocking here holds up no other call.
  Hook gate;
  // Says whether a sync only pretends.
  std::function<bool(const Path&)> drops_sync;
  // Stands in for rename.
  std::function<void(const Path& from, const Path& to)> moves;
  // Bounds each read and write.
  std::size_t most_bytes = SIZE_MAX;
  // Grants every lock, and enforces none.
  bool fakes_locks = false;

  std::unique_ptr<File> open(const Path& path, OpenMode mode) override;
  std::unique_ptr<File> create_replacement(const Path& path, const Path& replaced) override;
  std::optional<FileInfo> stat(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& directory) override;
  void make_directory(const Path& path) override;
  void rename(const Path& from, const Path& to, Overwrite overwrite) override;
  void remove(const Path& path) override;
  void symlink(const Path& target, const Path& link) override;
  Path read_link(const Path& link) override;
  void sync_directory(const Path& path) override;
  std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t slot, LockMode mode) override;

  // These cannot fail, and have no hooks.
  Mount mount(const Path& path) override { return base_.mount(path); }
  void revalidate(const Path& path) override { base_.revalidate(path); }
  bool touch(const Path& path) override { return base_.touch(path); }
  std::unique_ptr<FileLock> keep_touching(const Path& path) override {
    return base_.keep_touching(path);
  }
  void pause(std::chrono::milliseconds duration) override { base_.pause(duration); }

 private:
  class HookedFile;

  template <class Call>
  auto around(const char* name, const Path& path, const Call& call);

  FileSystem& base_;
  std::mutex mutex_;
};

}  // namespace waypost
