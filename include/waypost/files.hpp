// Single checkpoint files, in the format of torch.save.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "waypost/pending.hpp"
#include "waypost/value.hpp"

namespace waypost {

// Replaces `path` so that a crash leaves the old file or the new, never a mix. Durable on return.
// Creates missing folders. A file that is replaced passes on its mode and group. Throws IoError.
void save(const Value& value, const Path& path);

// Like `save`, but returns once `value` is copied. Saves commit in the order of the calls.
// First throws the failure of an earlier call, if nobody has waited for it.
Pending<Path> save_async(const Value& value, const Path& path);

struct LoadOptions {
  std::optional<std::vector<std::string>> keys{};  // Read only these top-level entries.
  bool verify = true;                              // Compare checksums.
};

// Reads a file, or any listed checkpoint, into memory that the result owns. Runs none of its code:
// classes come back as inert Objects. Throws DamagedError, LimitError or IoError.
Value load(const Path& path, const LoadOptions& options = {});

struct AverageOptions {
  bool keep_rest = false;  // Give the whole of the newest input, with the mean in place of `key`.
};

// The mean of the floating and complex tensors under `key`, a dotted path, each in its own dtype.
// All else is the newest input's: the last committed if all are of one run, or else the last named.
// Throws as `load` does, or MismatchError, which names the key.
Value average(const std::vector<Path>& paths, const std::optional<std::string>& key = {},
              const AverageOptions& options = {});

struct Report {
  bool checksummed = false;           // False if damage to the values could not be seen.
  std::vector<std::string> problems;  // Each names a tensor or record.
  // True if it is in another program's format, such as NumPy's, and so was not checked. The one
  // problem then says what it is and what reads it.
  bool foreign = false;

  bool ok() const { return problems.empty(); }
};

// Reads a whole file and reports its damage. Throws IoError if it cannot be read.
Report verify(const Path& path);

}  // namespace waypost
