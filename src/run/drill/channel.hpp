// How a job and the `waypost drill` that started it talk. The drill makes a scratch folder, and
// names it in an environment variable. In that folder:
//
//   1. The job appends an Event to one file whenever it opens a run, resumes or saves.
//   2. After a save, the job waits.
//   3. The drill looks at the checkpoint. It then kills the job, or posts a reply to let it go on.
//
// The drill removes the events and the replies between two starts of the job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "waypost/errors.hpp"

namespace waypost::drill {

inline constexpr const char* kVariable = "WAYPOST_DRILL";

struct Event {
  enum class Type : char {
    Opened = 'o',       // `path` is the real folder that `run` stands for.
    Resumed = 'r',      // `path` is the checkpoint, and is empty if there was none.
    Saved = 's',        // `path` is the checkpoint, and `text` the name of the awaited reply.
    Looked = 'l',       // `path` is a real run that the job read, and has not opened as a Run.
    Substituted = 'u',  // `path` is a real checkpoint, in whose place the newest of `run` is taken.
    Refused = 'x',      // `text` says what the job did that a drill cannot redirect.
  };

  Type type = Type::Opened;
  Path run{};  // A scratch run's folder.
  Path path{};
  std::int64_t step = 0;
  std::string text{};
};

// All members throw IoError.
class Channel {
 public:
  explicit Channel(Path scratch) : scratch_(std::move(scratch)) {}

  // The folder below which the scratch runs lie.
  Path runs() const { return scratch_ / "runs"; }
  // The folder that remembers which real folders the job opens as runs, from one start to the next.
  Path known_runs() const { return scratch_ / "known"; }

  // These two are for the job, from any process and thread.
  void post(const Event& event) const;
  // Ends the process if the drill has given this start up and could not kill it.
  void await_reply(const std::string& name) const;

  // The rest are for the drill.
  void reset();
  // Returns the oldest event that has not been returned yet. Never waits.
  std::optional<Event> take();
  void reply(const std::string& name) const;

 private:
  Path events() const { return scratch_ / "events"; }
  Path replies() const { return scratch_ / "replies"; }

  Path scratch_;
  std::uint64_t taken_bytes_ = 0;
};

}  // namespace waypost::drill
