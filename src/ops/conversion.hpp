// Writes a checkpoint, or a part of one, to another file.
#pragma once

#include "ops/lazy_tensors.hpp"

namespace waypost {

struct Output {
  Path path;  // Its name picks the format.
  Overwrite overwrite = Overwrite::No;
  std::optional<std::string> strip_prefix{};
};

struct Written {
  std::size_t tensors = 0;
  std::uint64_t size_bytes = 0;
  std::vector<std::string> left_out;  // Entries that safetensors cannot hold.
};

// Takes torch's names and the usual short ones. Throws UsageError.
DType floating_dtype_named(std::string_view name);

// Throws UsageError if the output is there and may not be replaced.
void check_vacant(FileSystem& fs, const Output& output);

// Changes `root`, whose storages `lazy_tensors` supplies. A bare tensor in safetensors is named
// after `key`. The file appears only once the inputs have passed their checks.
Written write_output(FileSystem& fs, const Value& root, const std::optional<std::string>& key,
                     LazyTensors& lazy_tensors, const Output& output);

// `dtype` is for the floating tensors.
Written convert(FileSystem& fs, const Path& path, const std::optional<std::string>& key,
                std::optional<DType> dtype, const Output& output);

}  // namespace waypost
