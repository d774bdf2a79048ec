// What `waypost show` knows about a file.
#pragma once

#include "ops/measures.hpp"
#include "ops/tree.hpp"

namespace waypost {

// Of a node, with all under it.
struct Facts {
  std::size_t tensors = 0;
  std::uint64_t size_bytes = 0;  // As stored: ties and repeats count once.
  std::optional<std::size_t> tied_to{};
  std::optional<Statistics> statistics{};
  bool all_finite = true;
  std::size_t form = 0;  // A hash of the keys, dtypes and shapes inside.
};

struct Contents {
  std::vector<Node> nodes;
  std::vector<Facts> facts;  // One for each node.
};

// Reads the tensors only for `statistics`, and then checks them.
Contents read_contents(Input& input, bool statistics);

// A line of the folded tree.
struct Line {
  std::size_t node;
  std::size_t depth;
  std::size_t alike = 0;    // Later siblings that differ only in the numbers in their keys.
  std::size_t skipped = 0;  // If not 0, the line stands for this many siblings, from `node` on.
};

// Folding never hides a tensor with a value that is not finite.
std::vector<Line> outline(const Contents& contents, bool fold);

}  // namespace waypost
