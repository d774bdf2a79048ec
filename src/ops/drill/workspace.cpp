#include "ops/drill/workspace.hpp"

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

#include "io/durable.hpp"
#include "io/file_system.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

Path make_scratch_folder() {
  const char* chosen = std::getenv("TMPDIR");
  const Path parent = chosen == nullptr || *chosen == '\0' ? "/tmp" : chosen;
  std::string name = absolute_path(parent) / "waypost-drill-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    throw IoError(errno, parent, "could not make a scratch folder; set TMPDIR to another place");
  }
  return std::filesystem::canonical(name);
}

std::uint64_t checkpoint_bytes(const Path& path) {
  FileSystem& fs = real_file_system();
  const FileInfo info = fs.stat(path, Links::Keep).value_or(FileInfo());
  if (info.type != FileType::Directory) {
    return info.size;
  }
  std::uint64_t total = 0;
  for (const std::string& name : fs.list(path)) {
    total += checkpoint_bytes(path / name);
  }
  return total;
}

}  // namespace

Workspace::Workspace() : path_(make_scratch_folder()), channel_(path_) {}

Workspace::~Workspace() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void Workspace::clear_runs() {
  remove_tree(real_file_system(), channel_.runs());
  make_directories(real_file_system(), channel_.runs());
  make_directories(real_file_system(), channel_.known_runs());
}

Path Workspace::keep_copy(const Path& checkpoint, std::size_t number) {
  using std::filesystem::copy_options;
  Path copy = path_ / compose("copy-{}", number);
  std::error_code failure;
  for (const copy_options how : {copy_options::create_hard_links, copy_options::none}) {
    remove_tree(real_file_system(), copy);
    std::filesystem::copy(checkpoint, copy, how | copy_options::recursive, failure);
    if (!failure) {
      return copy;
    }
  }
  throw IoError(failure.value(), path_, "could not keep a checkpoint; set TMPDIR to another place");
}

void Workspace::require_room(const Path& checkpoint, std::size_t count) const {
  std::error_code failure;
  const auto free_bytes = static_cast<double>(std::filesystem::space(path_, failure).available);
  const auto each_bytes = static_cast<double>(checkpoint_bytes(checkpoint));
  if (!failure && each_bytes * static_cast<double>(count) > free_bytes) {
    constexpr double kMegabyte = 1e6;
    fail<Error>(
        "the drill needs room for {} more checkpoints of {:.1f} MB, and {} has {:.1f} MB free; set "
        "TMPDIR to a larger disk, or lower --saves",
        count, each_bytes / kMegabyte, quote_path(path_.parent_path()), free_bytes / kMegabyte);
  }
}

}  // namespace waypost::drill
