// Folds the tree of a checkpoint to fit a screen.
#pragma once

#include "ops/contents.hpp"

namespace waypost {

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
