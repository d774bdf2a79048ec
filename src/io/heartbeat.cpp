#include "io/heartbeat.hpp"

#include <map>
#include <mutex>

#include "io/process.hpp"
#include "io/threads.hpp"

namespace waypost {
namespace {

class Heart {
 public:
  void add(FileSystem& fs, const Path& path) {
    const std::lock_guard lock(mutex_);
    if (!beating_) {
      start_thread([this] { beat(); }).detach();
      beating_ = true;
    }
    files_[path] = &fs;
  }

  void remove(const Path& path) {
    const std::lock_guard lock(mutex_);
    files_.erase(path);
  }

 private:
  void beat() {
    while (true) {
      std::this_thread::sleep_for(kHeartbeatInterval);
      std::unique_lock lock(mutex_);
      if (files_.empty()) {
        beating_ = false;
        return;
      }
      const auto files = files_;
      lock.unlock();  // A stalled server must not hold up those who add and remove.
      for (const auto& [path, fs] : files) {
        fs->touch(path);
      }
    }
  }

  std::mutex mutex_;
  std::map<Path, FileSystem*> files_;
  bool beating_ = false;
};

class Heartbeat final : public FileLock {
 public:
  Heartbeat(FileSystem& fs, Path path) : path_(std::move(path)) {
    per_process<Heart>().add(fs, path_);
  }
  ~Heartbeat() override { per_process<Heart>().remove(path_); }

 private:
  Path path_;
};

}  // namespace

std::unique_ptr<FileLock> start_heartbeat(FileSystem& fs, const Path& path) {
  return std::make_unique<Heartbeat>(fs, path);
}

}  // namespace waypost
