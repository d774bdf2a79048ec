// Claims do the work of file locks between machines that may not share any.
//
// A claim is an empty file in `.waypost/claims`, whose name says who claims what. No name is used
// twice, so no machine has it cached. Its holder renews its time every few seconds, and it lapses
// if that stops for too long. Every process makes a claim beside each of its locks.
//
// Where a file lock of the same lock domain stands behind a claim, that lock decides, since it ends
// at once with its process. Any other claim is foreign.
#pragma once

#include <chrono>
#include <optional>

#include "catalog/folder.hpp"
#include "io/process.hpp"

namespace waypost {

// The longest that a mount which lags is taken to hide another machine's change.
inline constexpr std::chrono::minutes kLongestLag{6};

// What is claimed: one of the four locks of a folder.
struct Subject {
  enum class Kind : std::uint8_t { Writer, Metadata, Hold, Place };

  Kind kind = Kind::Writer;
  std::uint64_t commit = 0;  // Of a hold or a place.
};

// A claim as its name describes it.
struct ListedClaim {
  std::string name;
  Subject subject;
  bool is_locked = false;         // Whether a working file lock stands behind it.
  std::uint32_t lock_domain = 0;  // These two are of its holder's mount.
  bool lags = false;
  std::uint32_t boot = 0;
  ProcessId process;
  std::string host;
};

// A claim of this process, until it is destroyed. It keeps `lock` for as long.
class Claim final : public FileLock {
 public:
  // Makes no file if the disk is full, or if this process may not write there. Throws IoError.
  Claim(const Folder& folder, Subject subject, bool is_locked,
        std::unique_ptr<FileLock> lock = nullptr);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() override;

  const Path& path() const { return path_; }
  bool was_made() const { return was_made_; }
  // Whether another process has taken this one for dead, and removed its file.
  bool is_revoked() const { return was_made_ && !folder_.stat(path_); }
  // Makes the file again, or for the first time. False where the constructor would make none.
  bool make();

 private:
  const Folder folder_;
  const int pid_;
  std::unique_ptr<FileLock> lock_;
  const Path path_;
  bool was_made_ = false;
  std::unique_ptr<FileLock> heartbeat_;
};

// The claims that a folder held at one moment.
class Claims {
 public:
  // `own` was made just now, if it is given. That gets the listing past every cache, and tells the
  // time by the clock that stamps the claims.
  Claims(const Folder& folder, bool locks_work, const Claim* own);

  const std::vector<ListedClaim>& foreign() const { return foreign_; }
  // How long a claim has left unless it is renewed; nothing if it is gone or has lapsed.
  struct Life {
    std::int64_t renewed_ns = 0;
    std::chrono::nanoseconds left{};
  };
  std::optional<Life> life_of(const ListedClaim& claim) const;
  // When a writer on another machine last renewed its claim; nothing if there is no such claim.
  std::optional<std::int64_t> remote_writer_renewed_ns() const;
  // For the holder of the writer's lock. Revokes the claims of those that had that lock before it,
  // and returns whether one may still live: a machine that is cut off for long loses its locks.
  bool revoke_earlier_writers() const;
  // Removes those whose process has ended, or has not renewed them for an hour.
  void sweep() const;

 private:
  std::optional<Life> life_within(const ListedClaim& claim, std::chrono::seconds limit) const;

  const Folder& folder_;
  std::vector<ListedClaim> foreign_;
  std::vector<ListedClaim> others_;
  Path own_;
};

// Says why opening a run is taking long.
void warn_of_silent_writer(const Folder& folder, const ProcessId& process, const std::string& host,
                           std::chrono::seconds wait);

struct SoleClaim {
  std::unique_ptr<Claim> own;  // Null if there is a rival.
  Claims listed;               // As they were after `own` was made.
  std::optional<ListedClaim> rival{};
  bool revoked_another = false;  // Its holder may only have stalled, and be about to go on.
};

// Claims a subject that only one process may have. The caller has its file lock.
//   1. The caller's claim is made, and then the claims are listed. Of two processes that do so at
//      once, at least one sees the other's.
//   2. If no foreign claim has the subject, the caller has it.
//   3. Otherwise the caller's claim is removed, and the foreign one is watched until it ends, or
//      lapses and is revoked. Step 1 follows.
// Gives up once `patience` has passed and the rival has renewed its claim.
SoleClaim claim_alone(const Folder& folder, Subject subject, bool locks_work,
                      std::chrono::seconds patience);

}  // namespace waypost
