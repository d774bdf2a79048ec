// The file locks of a folder. Each is one numbered slot of a file.
#pragma once

#include <optional>

#include "catalog/folder.hpp"

namespace waypost {

// The slots of `Folder::locks`.
inline constexpr std::uint64_t kWriterSlot = 0;
inline constexpr std::uint64_t kMetadataSlot = 1;
inline constexpr std::uint64_t kHoldSlots = 2;  // Plus the commit number.

// Nothing if the file system has no locks; null if the slot is taken.
std::optional<std::unique_ptr<FileLock>> try_slot(FileSystem& fs, const Path& file,
                                                  std::uint64_t slot, LockMode mode);
std::optional<std::unique_ptr<FileLock>> try_slot(const Folder& folder, std::uint64_t slot,
                                                  LockMode mode = LockMode::Exclusive);
bool is_taken(FileSystem& fs, const Path& file, std::uint64_t slot);

// Some file systems grant every lock, so this sees whether one that is held keeps out a second.
bool do_locks_work(const Folder& folder, const FileLock* held, std::uint64_t slot);

}  // namespace waypost
