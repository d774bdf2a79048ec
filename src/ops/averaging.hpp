// The mean of several checkpoints.
#pragma once

#include "ops/lazy_tensors.hpp"
#include "ops/tree.hpp"
#include "waypost/files.hpp"

namespace waypost {

// An Average has the structure of the newest input: the last committed if all are of one run, and
// otherwise the last named. Its fractional tensors under the key are lazy means.
class Average {
 public:
  // Throws MismatchError, naming the key, unless all have the same tensors under `key`.
  Average(FileSystem& fs, std::span<const Path> paths, const std::optional<std::string>& key,
          const AverageOptions& options);

  std::size_t newest_position() const { return newest_; }
  Input& newest() { return *inputs_[newest_]; }
  const Value& root() const { return inputs_[newest_]->root(); }
  LazyTensors& lazy_tensors() { return lazy_tensors_; }
  // How many of the tensors are means.
  std::size_t averaged() const { return averaged_; }

 private:
  // Lists the part of an input that is averaged.
  std::vector<Node> nodes_of(const Input& input) const;
  std::vector<std::vector<Term>> gather_terms(const std::vector<Node>& nodes);

  std::optional<std::string> inner_key_;  // Set if the inputs are open whole, to keep the rest.
  std::vector<std::unique_ptr<Input>> inputs_;
  std::size_t newest_;
  LazyTensors lazy_tensors_;
  std::size_t averaged_ = 0;
};

// Picks the best or last `count` checkpoints that a folder lists, oldest first. Throws UsageError
// if the folder has fewer.
enum class Pick : std::uint8_t { Best, Last };
std::vector<Path> pick_checkpoints(FileSystem& fs, const Path& run, Pick pick, std::int64_t count);

}  // namespace waypost
