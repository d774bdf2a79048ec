// The calls of a disk that is running. What a crash does to it is in simulated_crash.cpp.
#include "simulated_disk.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace waypost {

class SimulatedDisk::OpenFile final : public File {
 public:
  OpenFile(SimulatedDisk& disk, Inode inode, bool writable)
      : disk_(disk), inode_(inode), writable_(writable) {}

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache /*cache*/) override {
    const std::lock_guard lock(disk_.mutex_);
    return offset < bytes().size()
               ? bytes().copy(reinterpret_cast<char*>(into.data()), into.size(), offset)
               : 0;
  }

  std::size_t write_some(std::uint64_t offset, std::span<const std::byte> from,
                         Cache /*cache*/) override {
    if (!writable_) {
      throw IoError(EBADF, {}, "could not write");
    }
    const std::lock_guard lock(disk_.mutex_);
    disk_.change({inode_, {}, offset, {reinterpret_cast<const char*>(from.data()), from.size()}});
    return from.size();
  }

  std::uint64_t size() override {
    const std::lock_guard lock(disk_.mutex_);
    return bytes().size();
  }

  void allocate(std::uint64_t size_bytes) override {
    const std::lock_guard lock(disk_.mutex_);
    disk_.change({inode_, {}, size_bytes, {}});
  }

  void sync() override {
    const std::lock_guard lock(disk_.mutex_);
    disk_.sync(inode_);
  }

  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) override { return true; }

  std::shared_ptr<std::byte> map() override {
    const std::lock_guard lock(disk_.mutex_);
    const auto copy = std::make_shared<std::string>(bytes());
    return {copy, reinterpret_cast<std::byte*>(copy->data())};
  }

 private:
  const std::string& bytes() const { return disk_.nodes_[inode_]->bytes; }

  SimulatedDisk& disk_;
  Inode inode_;
  bool writable_;
};

class SimulatedDisk::Lock final : public FileLock {
 public:
  Lock(std::mutex& mutex, int& holders) : mutex_(mutex), holders_(holders) {}
  ~Lock() override {
    const std::lock_guard lock(mutex_);
    holders_ = holders_ < 0 ? 0 : holders_ - 1;
  }

 private:
  std::mutex& mutex_;
  int& holders_;
};

SimulatedDisk::SimulatedDisk()
    : nodes_{std::make_shared<Node>(Node{FileType::Other}),
             std::make_shared<Node>(Node{FileType::Directory})} {}

// Links lead only to names in their own folder, which is all that the product makes.
SimulatedDisk::Place SimulatedDisk::find(const Path& path, Links links) const {
  const std::string& text = path.native();
  Place place{kNone, {}, kRoot};
  for (std::size_t at = text.find('/', 1); at != std::string::npos;) {
    const std::size_t end = text.find('/', at + 1);
    place = {place.inode, text.substr(at + 1, end - at - 1), kNone};
    const auto& names = nodes_[place.folder]->names;
    auto found = names.find(place.name);
    if (found != names.end() && nodes_[found->second]->type == FileType::Symlink &&
        (links == Links::Resolve || end != std::string::npos)) {
      found = names.find(nodes_[found->second]->bytes);
    }
    place.inode = found == names.end() ? kNone : found->second;
    at = end;
  }
  return place;
}

SimulatedDisk::Inode SimulatedDisk::existing(const Path& path, FileType type) const {
  const Inode inode = find(path, type == FileType::Symlink ? Links::Keep : Links::Resolve).inode;
  if (nodes_[inode]->type != type) {
    const int code = inode == kNone                ? ENOENT
                     : type == FileType::Directory ? ENOTDIR
                     : type == FileType::Regular   ? EISDIR
                                                   : EINVAL;
    throw IoError(code, path, "could not open");
  }
  return inode;
}

SimulatedDisk::Inode SimulatedDisk::create(const Path& path, FileType type,
                                           const std::string& bytes) {
  const Place place = find(path, Links::Keep);
  if (place.inode != kNone || nodes_[place.folder]->type != FileType::Directory) {
    throw IoError(place.inode != kNone ? EEXIST : ENOENT, path, "could not create");
  }
  nodes_.push_back(std::make_shared<Node>(Node{type, bytes, bytes}));
  change({place.folder, {{place.name, nodes_.size() - 1}}});
  return nodes_.size() - 1;
}

SimulatedDisk::Inode SimulatedDisk::open_inode(const Path& path, OpenMode mode) {
  const bool creates = mode == OpenMode::Create ||
                       (mode == OpenMode::Update && find(path, Links::Resolve).inode == kNone);
  return creates ? create(path, FileType::Regular) : existing(path, FileType::Regular);
}

std::unique_ptr<File> SimulatedDisk::open(const Path& path, OpenMode mode) {
  const std::lock_guard lock(mutex_);
  return std::make_unique<OpenFile>(*this, open_inode(path, mode), mode != OpenMode::Read);
}

std::optional<FileInfo> SimulatedDisk::stat(const Path& path, Links links) {
  const std::lock_guard lock(mutex_);
  const Inode inode = find(path, links).inode;
  if (inode == kNone) {
    return std::nullopt;
  }
  const Node& node = *nodes_[inode];
  return FileInfo{node.type, node.bytes.size(), node.modified_ns, path == "/" ? 0U : 1U, inode};
}

std::vector<std::string> SimulatedDisk::list(const Path& directory) {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names;
  for (const auto& [name, inode] : nodes_[existing(directory, FileType::Directory)]->names) {
    names.push_back(name);
  }
  return names;
}

void SimulatedDisk::make_directory(const Path& path) {
  const std::lock_guard lock(mutex_);
  create(path, FileType::Directory);
}

void SimulatedDisk::rename(const Path& from, const Path& to, Overwrite overwrite) {
  const std::lock_guard lock(mutex_);
  const Place source = find(from, Links::Keep);
  const Place target = find(to, Links::Keep);
  const int code = source.inode == kNone                                 ? ENOENT
                   : target.inode != kNone && overwrite == Overwrite::No ? EEXIST
                   : nodes_[target.inode]->type == FileType::Directory   ? EISDIR
                                                                         : 0;
  if (code != 0) {
    throw IoError(code, to, "could not rename");
  }
  if (source.folder == target.folder) {
    return change({source.folder, {{source.name, kNone}, {target.name, source.inode}}});
  }
  change({target.folder, {{target.name, source.inode}}});
  change({source.folder, {{source.name, kNone}}});
}

void SimulatedDisk::remove(const Path& path) {
  const std::lock_guard lock(mutex_);
  const Place place = find(path, Links::Keep);
  if (!nodes_[place.inode]->names.empty()) {
    throw IoError(ENOTEMPTY, path, "could not remove");
  }
  if (place.inode == kNone) {
    return;
  }
  change({place.folder, {{place.name, kNone}}});
  const auto& names = nodes_[place.folder]->durable_names;
  if (nodes_[place.inode]->type == FileType::Regular &&
      std::any_of(names.begin(), names.end(), [&](const auto& each) {
        return each.second == place.inode && each.first != place.name;
      })) {
    const std::string reused(nodes_[place.inode]->bytes.size(), '\xEE');
    unsynced_.push_back(std::make_shared<const Change>(Change{place.inode, {}, 0, reused}));
  }
}

void SimulatedDisk::symlink(const Path& target, const Path& link) {
  const std::lock_guard lock(mutex_);
  create(link, FileType::Symlink, target);
}

Path SimulatedDisk::read_link(const Path& link) {
  const std::lock_guard lock(mutex_);
  return nodes_[existing(link, FileType::Symlink)]->bytes;
}

void SimulatedDisk::sync_directory(const Path& path) {
  const std::lock_guard lock(mutex_);
  sync(existing(path, FileType::Directory));
}

std::unique_ptr<FileLock> SimulatedDisk::try_lock(const Path& path, std::uint64_t slot,
                                                  LockMode mode) {
  const std::lock_guard lock(mutex_);
  int& holders = locks_[{open_inode(path, OpenMode::Update), slot}];
  if (holders < 0 || (holders > 0 && mode == LockMode::Exclusive)) {
    return nullptr;
  }
  holders = mode == LockMode::Exclusive ? -1 : holders + 1;
  return std::make_unique<Lock>(mutex_, holders);
}

}  // namespace waypost
