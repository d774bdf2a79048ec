#include "io/late_upload.hpp"

#include <mutex>

#include "io/process.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

struct UploadWarnings {
  std::mutex mutex;
  OnceWarner warn_once;
};

// Null for a mount that has a file in its storage once the file is synced.
const char* way_to_finish_uploads(const std::string& mount_type) {
  if (mount_type == "fuse.drive") {  // Google Drive under Colab.
    return "call google.colab.drive.flush_and_unmount() before the runtime ends";
  }
  if (mount_type == "fuse.rclone") {  // A run there always has rclone's write cache.
    return "keep rclone running until it has uploaded everything";
  }
  return nullptr;
}

}  // namespace

void warn_of_late_uploads(FileSystem& fs, const Path& folder) {
  if (const char* remedy = way_to_finish_uploads(fs.mount(folder).type)) {
    auto& given = per_process<UploadWarnings>();
    const std::lock_guard lock(given.mutex);
    given.warn_once(
        compose("{} is on a mount that can upload a file some time after its save has returned, so "
                "the newest saves can be lost with this machine; {}",
                quote_path(folder), remedy));
  }
}

}  // namespace waypost
