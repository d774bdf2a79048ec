#include "run/mirror/listed_files.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <utility>

namespace waypost {

class ListedFiles::Opened final : public File {
 public:
  Opened(ListedFiles& files, Path path, std::uint64_t size_bytes)
      : files_(files), path_(std::move(path)), size_bytes_(size_bytes) {}

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache /*cache*/) override {
    const std::uint64_t left = size_bytes_ - std::min(offset, size_bytes_);
    return files_.read(files_.key_of(path_), offset,
                       into.first(std::min<std::uint64_t>(into.size(), left)));
  }
  std::size_t write_some(std::uint64_t /*offset*/, std::span<const std::byte> /*bytes*/,
                         Cache /*cache*/) override {
    refuse(path_);
  }
  std::uint64_t size() override { return size_bytes_; }
  void allocate(std::uint64_t /*size_bytes*/) override { refuse(path_); }
  void sync() override { refuse(path_); }
  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) override { return true; }
  std::shared_ptr<std::byte> map() override { return nullptr; }

 private:
  ListedFiles& files_;
  Path path_;
  std::uint64_t size_bytes_;
};

void ListedFiles::refuse(const Path& path) { throw IoError(EROFS, path, "can only be read"); }

std::string ListedFiles::key_of(const Path& path) const {
  return path.native().substr(std::min(path.native().size(), (root_ / "").native().size()));
}

void ListedFiles::replace(const std::map<std::string, Listed>& listing) {
  const std::lock_guard lock(mutex_);
  std::erase_if(objects_, [&](const auto& object) {
    const auto now = listing.find(object.first);
    return now == listing.end() || now->second != object.second.listed;
  });
  for (const auto& [key, listed] : listing) {
    objects_.try_emplace(key, Object{listed});
  }
}

void ListedFiles::supply(const std::string& key, std::uint64_t start, std::string bytes) {
  const std::lock_guard lock(mutex_);
  std::string& piece = objects_.at(key).pieces[start];
  if (bytes.size() > piece.size()) {
    piece = std::move(bytes);
  }
}

bool ListedFiles::has_whole(const Path& path) {
  const std::lock_guard lock(mutex_);
  const auto found = objects_.find(key_of(path));
  if (found == objects_.end() ||
      found->second.pieces[0].size() >= found->second.listed.size_bytes) {
    return true;
  }
  found->second.wanted[0] = found->second.listed.size_bytes;
  return false;
}

std::vector<ListedFiles::Range> ListedFiles::take_wanted(std::uint64_t margin_bytes) {
  const std::lock_guard lock(mutex_);
  std::vector<Range> ranges;
  for (auto& [key, object] : objects_) {
    for (const auto& [start, end] : std::exchange(object.wanted, {})) {
      Range range{key, start - std::min(start, margin_bytes),
                  std::min(object.listed.size_bytes, end + margin_bytes)};
      if (!ranges.empty() && ranges.back().key == key && range.start <= ranges.back().end) {
        ranges.back().end = std::max(ranges.back().end, range.end);
      } else {
        ranges.push_back(std::move(range));
      }
    }
  }
  return ranges;
}

std::size_t ListedFiles::read(const std::string& key, std::uint64_t offset,
                              std::span<std::byte> into) {
  const std::lock_guard lock(mutex_);
  const auto found = objects_.find(key);
  if (found == objects_.end() || into.empty()) {
    return 0;
  }
  for (const auto& [start, bytes] : found->second.pieces) {
    if (start <= offset && offset + into.size() <= start + bytes.size()) {
      std::memcpy(into.data(), bytes.data() + (offset - start), into.size());
      return into.size();
    }
  }
  std::uint64_t& end = found->second.wanted[offset];
  end = std::max(end, offset + into.size());
  std::fill(into.begin(), into.end(), std::byte{0});
  return into.size();
}

std::unique_ptr<File> ListedFiles::open(const Path& path, OpenMode mode) {
  if (mode != OpenMode::Read) {
    refuse(path);
  }
  const auto info = stat(path, Links::Resolve);
  if (!info || info->type != FileType::Regular) {
    throw IoError(info ? EISDIR : ENOENT, path, "expected a file");
  }
  return std::make_unique<Opened>(*this, path, info->size);
}

std::optional<FileInfo> ListedFiles::stat(const Path& path, Links /*links*/) {
  const std::string key = key_of(path);
  const std::lock_guard lock(mutex_);
  if (const auto found = objects_.find(key); found != objects_.end()) {
    const Listed& listed = found->second.listed;
    // An object is never appended to, so each version is a new file.
    return FileInfo{FileType::Regular, listed.size_bytes, listed.stamp, 0,
                    static_cast<std::uint64_t>(listed.stamp)};
  }
  const auto below = objects_.lower_bound(key + "/");
  if (key.empty() || (below != objects_.end() && below->first.starts_with(key + "/"))) {
    return FileInfo{FileType::Directory};
  }
  return std::nullopt;
}

std::vector<std::string> ListedFiles::list(const Path& directory) {
  const std::string key = key_of(directory);
  const std::string prefix = key.empty() ? key : key + "/";
  const std::lock_guard lock(mutex_);
  std::set<std::string> names;
  for (auto each = objects_.lower_bound(prefix);
       each != objects_.end() && each->first.starts_with(prefix); ++each) {
    const std::string rest = each->first.substr(prefix.size());
    names.insert(rest.substr(0, rest.find('/')));
  }
  return {names.begin(), names.end()};
}

}  // namespace waypost
