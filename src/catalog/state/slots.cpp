#include "catalog/state/slots.hpp"

namespace waypost {

std::optional<std::unique_ptr<FileLock>> try_slot(FileSystem& fs, const Path& file,
                                                  std::uint64_t slot, LockMode mode) {
  try {
    return fs.try_lock(file, slot, mode);
  } catch (const IoError& error) {
    if (means_unsupported(error.code())) {
      return std::nullopt;
    }
    throw;
  }
}

std::optional<std::unique_ptr<FileLock>> try_slot(const Folder& folder, std::uint64_t slot,
                                                  LockMode mode) {
  return try_slot(folder.fs, folder.locks(), slot, mode);
}

bool is_taken(FileSystem& fs, const Path& file, std::uint64_t slot) {
  const auto lock = try_slot(fs, file, slot, LockMode::Exclusive);
  return lock && !*lock;
}

bool do_locks_work(const Folder& folder, const FileLock* held, std::uint64_t slot) {
  try {
    return held != nullptr && is_taken(folder.fs, folder.locks(), slot);
  } catch (const IoError& error) {
    if (means_read_only(error)) {
      return true;
    }
    throw;
  }
}

}  // namespace waypost
