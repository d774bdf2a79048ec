// What several test files need.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "io/file_system.hpp"
#include "waypost/waypost.hpp"

namespace waypost {

// Gives each test an empty folder, and collects its warnings.
class FolderTest : public testing::Test {
 protected:
  FolderTest();
  ~FolderTest() override;

  // All that were given since the last call.
  std::string take_warnings();

  const Path root_;

 private:
  std::mutex mutex_;
  std::string warnings_;
};

// The real file system, with a hook before each call that may log it, block it or throw.
class HookedFileSystem final : public FileSystem {
 public:
  // Called with the operation's name and its path, one call at a time.
  std::function<void(const std::string&, const Path&)> hook;
  // Bounds each read and write.
  std::size_t most_bytes = SIZE_MAX;
  // Grants every lock, and enforces none.
  bool fakes_locks = false;

  std::unique_ptr<File> open(const Path& path, OpenMode mode) override;
  std::optional<FileInfo> stat(const Path& path, Follow follow) override;
  std::vector<std::string> list(const Path& directory) override;
  void make_directory(const Path& path) override;
  void rename(const Path& from, const Path& to, Overwrite overwrite) override;
  void remove(const Path& path) override;
  void symlink(const Path& target, const Path& link) override;
  Path read_link(const Path& link) override;
  void sync_directory(const Path& path) override;
  std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t slot, LockMode mode) override;

  FileSystem& before(const std::string& call, const Path& path);

 private:
  std::mutex mutex_;
};

// A float32 tensor of `start`, `start + 1` and so on.
Tensor counting(std::int64_t count, float start = 0);
std::vector<float> floats(const Value& tensor);

std::string contents(const Path& path);
void overwrite(const Path& path, const std::string& bytes);
// Sorted, with hidden ones but without `.waypost`.
std::vector<std::string> names_in(const Path& folder);

using Names = std::vector<std::string>;

}  // namespace waypost
