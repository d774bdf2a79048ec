// Machines that mount one server's disk, and cache as much as the product allows for:
// - What `stat` found, a name's absence and a file's size, last until `revalidate`.
// - A folder's listing lasts until this machine changes or touches the folder.
// - A file that another machine replaces may keep its inode's number.
// - A machine's locks may hold on that machine alone.
#pragma once

#include <map>
#include <set>

#include "io/file_system.hpp"

namespace waypost {

class SimulatedNetwork;

// For one thread at a time.
class SimulatedMachine final : public FileSystem {
 public:
  enum class Kind : std::uint8_t {
    SharedLocks,  // As NFS.
    OwnLocks,     // As sshfs, and as NFS with nolock.
    Bucket,       // As OwnLocks, but it says that it lags.
  };

  SimulatedMachine(SimulatedNetwork& network, FileSystem& server, Kind kind, std::uint32_t number)
      : network_(network), server_(server), kind_(kind), number_(number) {}

  // Caches all that lies below `folder` on `disk`, and whether each of `more` exists. What is
  // cached already stays as it is.
  void browse(FileSystem& disk, const Path& folder, const std::vector<Path>& more = {});

  // While this is set, the files that the machine keeps touching grow old.
  bool stalled = false;
  // These make `revalidate` and `touch` leave the caches as they are, to show that a test needs
  // them.
  bool ignores_revalidate = false;
  bool ignores_touch = false;
  // As a folder does that is another user's.
  bool refuses_touch = false;

  std::unique_ptr<File> open(const Path& path, OpenMode mode) override;
  std::optional<FileInfo> stat(const Path& path, Links links) override;
  std::vector<std::string> list(const Path& directory) override;
  void make_directory(const Path& path) override;
  void rename(const Path& from, const Path& to, Overwrite overwrite) override;
  void remove(const Path& path) override;
  void symlink(const Path& target, const Path& link) override;
  Path read_link(const Path& link) override { return server_.read_link(link); }
  void sync_directory(const Path& path) override { server_.sync_directory(path); }
  std::unique_ptr<FileLock> try_lock(const Path& path, std::uint64_t slot, LockMode mode) override;

  Mount mount(const Path& path) override;
  void revalidate(const Path& path) override;
  bool touch(const Path& path) override;
  std::unique_ptr<FileLock> keep_touching(const Path& path) override;
  void pause(std::chrono::milliseconds duration) override;

 private:
  class OpenFile;
  class Heartbeat;

  std::optional<FileInfo> cached_stat(FileSystem& server, const Path& path, Links links);
  bool is_thought_absent(const Path& path) const;
  void forget_stat(const Path& path);
  // For a name that this machine creates or removes.
  void forget_name(const Path& path);

  SimulatedNetwork& network_;
  FileSystem& server_;
  const Kind kind_;
  const std::uint32_t number_;
  std::map<std::pair<std::string, Links>, std::optional<FileInfo>> stats_;
  std::map<std::string, std::vector<std::string>> listings_;
};

// The machines' one clock, which runs only while one of them pauses. It must outlive them.
class SimulatedNetwork {
 public:
  std::unique_ptr<SimulatedMachine> add_machine(FileSystem& server, SimulatedMachine::Kind kind) {
    return std::make_unique<SimulatedMachine>(*this, server, kind, ++machines_);
  }
  void pass(std::chrono::milliseconds duration);

 private:
  friend class SimulatedMachine;

  static inline std::uint32_t machines_ = 0;  // Of all networks: a job that restarts gets others.
  // A claim that was there before this network has the time 0, and a writer's has not lapsed yet.
  std::chrono::milliseconds now_{24'000};
  std::map<std::string, std::chrono::milliseconds> touched_;  // By the file's name.
  std::map<std::string, const SimulatedMachine*> kept_;
};

}  // namespace waypost
