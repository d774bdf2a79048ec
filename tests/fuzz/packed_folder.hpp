// A folder as one input: each file follows a line break, "FILE ", its name and a line break.
#pragma once

#include <algorithm>
#include <cerrno>
#include <map>

#include "io/file_system.hpp"

namespace waypost {

// A read-only file system, with the files in kPath. The caller keeps the input alive.
class PackedFolder final : public FileSystem {
 public:
  static constexpr std::string_view kMark = "\nFILE ";
  static constexpr const char* kPath = "folder";

  explicit PackedFolder(std::string_view input) {
    while (input.starts_with(kMark)) {
      input.remove_prefix(kMark.size());
      const std::string_view file = input.substr(0, input.find(kMark));
      if (const std::size_t end = file.find('\n'); end != file.npos) {
        files_.emplace(file.substr(0, end), file.substr(end + 1));
      }
      input.remove_prefix(file.size());
    }
  }

  std::unique_ptr<File> open(const Path& path, OpenMode /*mode*/) override {
    const auto found = files_.find(path.filename());
    if (found == files_.end()) {
      throw IoError(ENOENT, path, "cannot open");
    }
    return std::make_unique<Packed>(found->second);
  }

  std::optional<FileInfo> stat(const Path& path, Links /*links*/) override {
    if (path == kPath) {
      return FileInfo{FileType::Directory};
    }
    const auto found = files_.find(path.filename());
    if (found == files_.end()) {
      return std::nullopt;
    }
    return FileInfo{FileType::Regular, found->second.size()};
  }

  std::vector<std::string> list(const Path& /*directory*/) override {
    std::vector<std::string> names;
    for (const auto& [name, bytes] : files_) {
      names.push_back(name);
    }
    return names;
  }

  void make_directory(const Path& /*path*/) override { refuse(); }
  void rename(const Path& /*from*/, const Path& /*to*/, Overwrite /*how*/) override { refuse(); }
  void remove(const Path& /*path*/) override { refuse(); }
  void symlink(const Path& /*target*/, const Path& /*link*/) override { refuse(); }
  Path read_link(const Path& /*link*/) override { refuse(); }
  void sync_directory(const Path& /*path*/) override { refuse(); }
  std::unique_ptr<FileLock> try_lock(const Path& /*path*/, std::uint64_t /*slot*/,
                                     LockMode /*mode*/) override {
    refuse();
  }

 private:
  // Not an Error, so the fuzzer reports it.
  [[noreturn]] static void refuse() { throw std::logic_error("a reader did more than read"); }

  class Packed final : public File {
   public:
    explicit Packed(std::string_view bytes) : bytes_(bytes) {}

    std::size_t read_some(std::uint64_t offset, std::span<std::byte> into,
                          Cache /*cache*/) override {
      return bytes_.copy(reinterpret_cast<char*>(into.data()), into.size(),
                         std::min(offset, size()));
    }
    std::uint64_t size() override { return bytes_.size(); }
    bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) override { return true; }
    std::shared_ptr<std::byte> map() override { return nullptr; }

    std::size_t write_some(std::uint64_t /*offset*/, std::span<const std::byte> /*bytes*/,
                           Cache /*cache*/) override {
      refuse();
    }
    void allocate(std::uint64_t /*size_bytes*/) override { refuse(); }
    void sync() override { refuse(); }

   private:
    std::string_view bytes_;
  };

  std::map<std::string, std::string_view> files_;
};

}  // namespace waypost
