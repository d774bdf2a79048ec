// A Sink takes the bytes of a file that is being written, and a Producer supplies them.
#pragma once

#include <functional>
#include <span>

#include "io/file_system.hpp"

namespace waypost {

class Sink {
 public:
  virtual ~Sink() = default;

  // If false, writes arrive in order and on the thread that started the save.
  virtual bool is_concurrent() const = 0;
  // Called once, before any write.
  virtual void prepare(std::uint64_t total_bytes) = 0;
  virtual void write(std::uint64_t offset, std::span<const std::byte> bytes) = 0;
};

// A Producer writes one whole file.
using Producer = std::function<void(Sink&)>;

// Creates `path`, which must not exist, and syncs its contents, though not its name. A file that
// will be renamed over another names that as `replaced`, and gets its permissions.
void write_new_file(FileSystem& fs, const Path& path, const Producer& produce,
                    const Path& replaced = {});

// Call it between closing a file that could not be written and removing it. rclone without a cache
// refuses a write with ESPIPE, hears of the close late, and would then bring the file back.
void await_close_after(FileSystem& fs, const IoError& error);

Producer text_producer(std::string text);

}  // namespace waypost
