#include "simulated_machine.hpp"

#include <algorithm>
#include <cerrno>

#include "io/heartbeat.hpp"

namespace waypost {

// It ends where this machine believes that it does.
class SimulatedMachine::OpenFile final : public File {
 public:
  OpenFile(SimulatedMachine& machine, Path path, std::unique_ptr<File> file,
           std::optional<std::uint64_t> cached_size)
      : machine_(machine), path_(std::move(path)), file_(std::move(file)), size_(cached_size) {}

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache cache) override {
    const std::uint64_t left = size_ ? *size_ - std::min(offset, *size_) : into.size();
    return file_->read_some(offset, into.first(std::min(into.size(), left)), cache);
  }
  std::size_t write_some(std::uint64_t offset, std::span<const std::byte> bytes,
                         Cache cache) override {
    size_.reset();
    machine_.forget_stat(path_);
    return file_->write_some(offset, bytes, cache);
  }
  std::uint64_t size() override { return size_ ? *size_ : file_->size(); }
  void allocate(std::uint64_t size_bytes) override { file_->allocate(size_bytes); }
  void sync() override { file_->sync(); }
  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) override { return true; }
  std::shared_ptr<std::byte> map() override { return file_->map(); }

 private:
  SimulatedMachine& machine_;
  Path path_;
  std::unique_ptr<File> file_;
  std::optional<std::uint64_t> size_;
};

class SimulatedMachine::Heartbeat final : public FileLock {
 public:
  Heartbeat(SimulatedMachine& machine, std::string name)
      : network_(machine.network_), name_(std::move(name)) {
    network_.kept_[name_] = &machine;
    network_.touched_[name_] = network_.now_;
  }
  ~Heartbeat() override { network_.kept_.erase(name_); }

 private:
  SimulatedNetwork& network_;
  std::string name_;
};

void SimulatedNetwork::pass(std::chrono::milliseconds duration) {
  now_ += duration;
  for (const auto& [name, machine] : kept_) {
    if (!machine->stalled && now_ - touched_[name] >= kHeartbeatInterval) {
      touched_[name] = now_;
    }
  }
}

void SimulatedMachine::browse(FileSystem& disk, const Path& folder, const std::vector<Path>& more) {
  cached_stat(disk, folder, Links::Keep);
  cached_stat(disk, folder, Links::Resolve);
  if (!is_thought_absent(folder) && has_type(disk, folder, FileType::Directory)) {
    for (const std::string& name : listings_.try_emplace(folder, disk.list(folder)).first->second) {
      browse(disk, folder / name);
    }
  }
  for (const Path& path : more) {
    browse(disk, path);
  }
}

std::optional<FileInfo> SimulatedMachine::cached_stat(FileSystem& server, const Path& path,
                                                      Links links) {
  if (const auto found = stats_.find({path, links}); found != stats_.end()) {
    return found->second;
  }
  if (is_thought_absent(path)) {
    return std::nullopt;
  }
  auto info = server.stat(path, links);
  if (info && path.parent_path().filename() == "claims") {
    info->modified_ns = std::chrono::nanoseconds(network_.touched_[path.filename()]).count();
  }
  if (info && info->type == FileType::Regular && kind_ != Kind::SharedLocks) {
    info->inode = std::hash<std::string>()(path);
  }
  return stats_[{path, links}] = info;
}

bool SimulatedMachine::is_thought_absent(const Path& path) const {
  for (std::string at = path; at.size() > 1; at.resize(at.rfind('/'))) {
    if (const auto found = stats_.find({at, Links::Keep});
        found != stats_.end() && !found->second) {
      return true;
    }
  }
  return false;
}

void SimulatedMachine::forget_stat(const Path& path) {
  stats_.erase({path, Links::Keep});
  stats_.erase({path, Links::Resolve});
}

void SimulatedMachine::forget_name(const Path& path) {
  forget_stat(path);
  const std::string below = path.native() + "/";
  for (auto each = stats_.lower_bound({below, Links::Keep});
       each != stats_.end() && each->first.first.starts_with(below);) {
    each = stats_.erase(each);
  }
  listings_.erase(path);
  listings_.erase(path.parent_path());
  // The kernel follows a link anew each time, so what a link led to is not cached past a change.
  std::erase_if(stats_, [&](const auto& each) {
    const auto link = stats_.find({each.first.first, Links::Keep});
    return each.first.second == Links::Resolve && link != stats_.end() && link->second &&
           link->second->type == FileType::Symlink;
  });
}

std::unique_ptr<File> SimulatedMachine::open(const Path& path, OpenMode mode) {
  const bool absent = is_thought_absent(path);
  if (mode == OpenMode::Read ? absent : is_thought_absent(path.parent_path())) {
    throw IoError(ENOENT, path, "could not open");
  }
  const auto found = stats_.find({path, Links::Resolve});
  const auto size = found != stats_.end() && found->second && mode != OpenMode::Create
                        ? std::optional(found->second->size)
                        : std::nullopt;
  if (mode != OpenMode::Read && !size) {
    forget_name(path);
  }
  return std::make_unique<OpenFile>(*this, path, server_.open(path, mode), size);
}

std::optional<FileInfo> SimulatedMachine::stat(const Path& path, Links links) {
  const auto info = cached_stat(server_, path, links);
  if (!info && links == Links::Resolve) {
    cached_stat(server_, path, Links::Keep);
  }
  return info;
}

std::vector<std::string> SimulatedMachine::list(const Path& directory) {
  if (is_thought_absent(directory)) {
    throw IoError(ENOENT, directory, "could not list");
  }
  const auto found = listings_.find(directory);
  return found != listings_.end() ? found->second : listings_[directory] = server_.list(directory);
}

void SimulatedMachine::make_directory(const Path& path) {
  forget_name(path);
  server_.make_directory(path);
}

void SimulatedMachine::rename(const Path& from, const Path& to, Overwrite overwrite) {
  if (is_thought_absent(from)) {
    throw IoError(ENOENT, to, "could not rename");
  }
  forget_name(from);
  forget_name(to);
  server_.rename(from, to, overwrite);
}

void SimulatedMachine::remove(const Path& path) {
  if (!is_thought_absent(path)) {
    forget_name(path);
    server_.remove(path);
  }
}

void SimulatedMachine::symlink(const Path& target, const Path& link) {
  forget_name(link);
  server_.symlink(target, link);
}

std::unique_ptr<FileLock> SimulatedMachine::try_lock(const Path& path, std::uint64_t slot,
                                                     LockMode mode) {
  if (is_thought_absent(path.parent_path())) {
    throw IoError(ENOENT, path, "could not open the lock file");
  }
  forget_stat(path);
  return server_.try_lock(path, slot + (std::uint64_t{mount(path).lock_domain} << 32U), mode);
}

Mount SimulatedMachine::mount(const Path& /*path*/) {
  return {true, "simulated", kind_ == Kind::SharedLocks ? 0 : number_, kind_ == Kind::Bucket, true};
}

void SimulatedMachine::revalidate(const Path& path) {
  if (ignores_revalidate) {
    return;
  }
  forget_stat(path);
  for (Path at = path.parent_path(); is_thought_absent(at); at = at.parent_path()) {
    forget_stat(at);
  }
}

bool SimulatedMachine::touch(const Path& path) {
  if (!ignores_touch && !refuses_touch) {
    listings_.erase(path);
  }
  return !refuses_touch;
}

std::unique_ptr<FileLock> SimulatedMachine::keep_touching(const Path& path) {
  return std::make_unique<Heartbeat>(*this, path.filename());
}

void SimulatedMachine::pause(std::chrono::milliseconds duration) { network_.pass(duration); }

}  // namespace waypost
