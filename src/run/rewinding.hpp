// Chooses the checkpoint that the next resume takes.
#pragma once

#include "run/viewer.hpp"

namespace waypost {

enum class Rewinder : std::uint8_t {
  Anyone,  // It is refused beside a writer in another process, whose next save would undo it.
  OwnJob,  // The writer itself, or another of its ranks.
};

// Durable on return. Throws UsageError or BusyError.
Checkpoint rewind_run(detail::Viewer& viewer, const Selector& checkpoint, Rewinder rewinder);

}  // namespace waypost
