#include "format/detect.hpp"

#include "format/zip_reader.hpp"

namespace waypost {

Format detect_format(const Source& source) {
  const std::string head = source.read_string(0, 512);
  if (head.starts_with("PK\3\4") || starts_like_ours(source) || ends_like_ours(source)) {
    return Format::TorchZip;
  }
  if (head.empty()) {
    throw DamagedError("the file is empty: it has not even a first record");
  }
  throw DamagedError("the file does not start with a record of torch.save's zip format");
}

bool is_checkpoint_file(FileSystem& fs, const Path& path) {
  try {
    detect_format(*open_source(fs, path));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace waypost
