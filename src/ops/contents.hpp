// What `waypost show` knows about a file.
#pragma once

#include <functional>
#include <string_view>

#include "ops/measures.hpp"
#include "ops/tree.hpp"

namespace waypost {

// Facts describe one node together with everything under it.
struct Facts {
  std::size_t tensors = 0;
  std::uint64_t size_bytes = 0;  // As stored: ties and repeats count once.
  std::optional<std::size_t> tied_to{};
  std::optional<Statistics> statistics{};
  bool all_finite = true;
  std::size_t form = 0;  // A hash of the keys, dtypes and shapes inside.
};

inline std::size_t mix_hash(std::size_t hash, std::string_view text) {
  return hash * 1'000'003 + std::hash<std::string_view>()(text);
}

struct Contents {
  std::vector<Node> nodes;
  std::vector<Facts> facts;  // One for each node.
};

// Reads the tensors only for `statistics`, and then checks them.
Contents read_contents(Input& input, bool statistics);

}  // namespace waypost
