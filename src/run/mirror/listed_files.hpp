// A store that the core cannot reach, seen as a folder through a listing and some of its bytes.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "io/file_system.hpp"

namespace waypost {

// Read-only. Bytes that it has not been given read as zeros, and are noted: whatever was worked out
// from them must be thrown away, and done again once they are supplied.
class ListedFiles final : public FileSystem {
 public:
  struct Listed {
    std::uint64_t size_bytes = 0;
    std::int64_t stamp = 0;  // Changes whenever the contents do.

    bool operator==(const Listed&) const = default;
  };
  struct Range {
    std::string key;
    std::uint64_t start = 0;
    std::uint64_t end = 0;
  };

  explicit ListedFiles(Path root) : root_(std::move(root)) {}

  const Path& root() const { return root_; }
  // A key is a path below the root.
  std::string key_of(const Path& path) const;

  // Keeps the bytes of the files that are unchanged.
  void replace(const std::map<std::string, Listed>& listing);
  void supply(const std::string& key, std::uint64_t start, std::string bytes);
  // Whether no byte of the file is lacking. If any is, all count as read in vain.
  bool has_whole(const Path& path);
  // What was read in vain since the last call, widened by the margin and merged.
  std::vector<Range> take_wanted(std::uint64_t margin_bytes);

  std::unique_ptr<File> open(const Path& path, OpenMode mode) override;
  std::optional<FileInfo> stat(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& directory) override;
  void make_directory(const Path& path) override { refuse(path); }
  void rename(const Path& from, const Path& /*to*/, Overwrite /*overwrite*/) override {
    refuse(from);
  }
  void remove(const Path& path) override { refuse(path); }
  void symlink(const Path& /*target*/, const Path& link) override { refuse(link); }
  Path read_link(const Path& link) override { refuse(link); }
  void sync_directory(const Path& path) override { refuse(path); }
  std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t /*slot*/,
                                     LockMode /*mode*/) override {
    refuse(path);
  }

 private:
  class Opened;
  struct Object {
    Listed listed;
    std::map<std::uint64_t, std::string> pieces{};    // By offset.
    std::map<std::uint64_t, std::uint64_t> wanted{};  // From start to end.
  };

  [[noreturn]] static void refuse(const Path& path);
  std::size_t read(const std::string& key, std::uint64_t offset, std::span<std::byte> into);

  const Path root_;
  std::mutex mutex_;
  std::map<std::string, Object> objects_;
};

}  // namespace waypost
