#include "catalog/state/occupants.hpp"

#include <algorithm>

#include "catalog/state/claims.hpp"
#include "catalog/state/slots.hpp"

namespace waypost {
namespace {

// The commits of the living claims of this kind that no file lock answers for.
std::set<std::uint64_t> observe_claims(const Folder& folder, Subject::Kind kind, LockState locks) {
  std::set<std::uint64_t> commits;
  try {
    const Claims claims(folder, locks != LockState::Unknown, nullptr);
    for (const ListedClaim& claim : claims.foreign()) {
      if (claim.subject.kind == kind && claims.life_of(claim)) {
        commits.insert(claim.subject.commit);
      }
    }
  } catch (const IoError& error) {
    if (!means_read_only(error)) {  // Another user's claims may be private.
      throw;
    }
  }
  return commits;
}

// Each question may go to a server, so this asks about all the commits at once, and then about
// each half that has a lock.
LockState add_locked_holds(const Folder& folder, std::span<const std::uint64_t> commits,
                           std::set<std::uint64_t>& held) {
  const LockState state = folder.fs.lock_state(folder.locks(), kHoldSlots + commits.front(),
                                               commits.back() - commits.front() + 1);
  if (commits.size() == 1) {
    if (state == LockState::Shared) {  // Whoever retires takes the slot exclusively, to test it.
      held.insert(commits.front());
    }
  } else if (state == LockState::Shared || state == LockState::Exclusive) {
    add_locked_holds(folder, commits.first(commits.size() / 2), held);
    add_locked_holds(folder, commits.subspan(commits.size() / 2), held);
  }
  return state;
}

}  // namespace

WriterState observe_writer(const Folder& folder) {
  // A writer names itself after it locks, and removes its name before it unlocks. One that starts
  // or closes meanwhile therefore lacks its name at one of the two looks.
  const bool was_named = folder.has_writer();
  const LockState lock = folder.fs.lock_state(folder.locks(), kWriterSlot, 1);
  if (lock == LockState::Exclusive ||
      !observe_claims(folder, Subject::Kind::Writer, lock).empty()) {
    return WriterState::Alive;
  }
  return was_named && folder.has_writer() ? WriterState::Killed : WriterState::Closed;
}

std::set<std::uint64_t> observe_holds(const Folder& folder,
                                      std::span<const std::uint64_t> commits) {
  std::set<std::uint64_t> held;
  if (commits.empty()) {
    return held;
  }
  const LockState locks = add_locked_holds(folder, commits, held);
  for (const std::uint64_t commit : observe_claims(folder, Subject::Kind::Hold, locks)) {
    if (std::ranges::binary_search(commits, commit)) {
      held.insert(commit);
    }
  }
  return held;
}

}  // namespace waypost
