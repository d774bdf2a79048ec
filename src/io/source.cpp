#include "io/source.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace waypost {
namespace {

class FileSource final : public Source {
 public:
  explicit FileSource(std::unique_ptr<File> file) : file_(std::move(file)), size_(file_->size()) {}

  std::uint64_t size() const override { return size_; }

  void read(std::uint64_t offset, std::span<std::byte> into, Cache cache) const override {
    read_all(*file_, offset, into, cache, size_);
  }

  bool is_cached(std::uint64_t offset, std::uint64_t size_bytes) const override {
    return file_->is_cached(offset, size_bytes);
  }

  std::shared_ptr<std::byte> map() const override { return file_->map(); }

 private:
  std::unique_ptr<File> file_;
  std::uint64_t size_;
};

class MemorySource final : public Source {
 public:
  explicit MemorySource(std::span<const std::byte> bytes) : bytes_(bytes) {}

  std::uint64_t size() const override { return bytes_.size(); }

  void read(std::uint64_t offset, std::span<std::byte> into, Cache /*cache*/) const override {
    if (!into.empty() && offset < size()) {
      std::memcpy(into.data(), bytes_.data() + offset, std::min(into.size(), size() - offset));
    }
  }

 private:
  std::span<const std::byte> bytes_;
};

class SliceSource final : public Source {
 public:
  SliceSource(std::shared_ptr<const Source> whole, std::uint64_t offset, std::uint64_t size_bytes)
      : whole_(std::move(whole)), offset_(offset), size_(size_bytes) {}

  std::uint64_t size() const override { return size_; }

  void read(std::uint64_t offset, std::span<std::byte> into, Cache /*cache*/) const override {
    if (offset < size_) {
      whole_->read(offset_ + offset, into.first(std::min(into.size(), size_ - offset)), Cache::Use);
    }
  }

 private:
  std::shared_ptr<const Source> whole_;
  std::uint64_t offset_;
  std::uint64_t size_;
};

}  // namespace

std::string Source::read_string(std::uint64_t offset, std::uint64_t size_bytes) const {
  std::string text(offset < size() ? std::min(size_bytes, size() - offset) : 0, '\0');
  read(offset, std::as_writable_bytes(std::span(text)), Cache::Use);
  return text;
}

std::shared_ptr<Source> open_source(FileSystem& fs, const Path& path) {
  const auto info = fs.stat(path, Links::Resolve);
  if (info && info->type == FileType::Directory) {
    throw IoError(EISDIR, path, "expected a checkpoint file; name one inside this folder");
  }
  if (info && info->type != FileType::Regular) {
    throw IoError(ESPIPE, path, "expected a checkpoint file, not a pipe or device");
  }
  return file_source(fs.open(path, OpenMode::Read));
}

std::shared_ptr<Source> file_source(std::unique_ptr<File> file) {
  return std::make_shared<FileSource>(std::move(file));
}

std::shared_ptr<Source> slice_source(std::shared_ptr<const Source> whole, std::uint64_t offset,
                                     std::uint64_t size_bytes) {
  return std::make_shared<SliceSource>(std::move(whole), offset, size_bytes);
}

std::shared_ptr<Source> memory_source(std::span<const std::byte> bytes) {
  return std::make_shared<MemorySource>(bytes);
}

}  // namespace waypost
