// Who is at work in a folder, as an onlooker sees it. Nothing here takes a lock or changes a file,
// so no writer waits or fails because of it. An answer may be out of date as soon as it is given,
// so nothing may be removed on its word.
#pragma once

#include <set>
#include <span>

#include "catalog/folder.hpp"

namespace waypost {

enum class WriterState : std::uint8_t {
  Alive,  // On another machine, one that was killed counts until its lock ends or its claim lapses.
  Closed,  // Also if there never was a writer.
  Killed,  // It ended without closing the folder.
};

// These throw IoError.
WriterState observe_writer(const Folder& folder);
// Those of `commits`, which are sorted, that somebody holds.
std::set<std::uint64_t> observe_holds(const Folder& folder, std::span<const std::uint64_t> commits);

}  // namespace waypost
