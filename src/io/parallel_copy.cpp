#include "io/parallel_copy.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "io/memory.hpp"
#include "io/threads.hpp"

namespace waypost {

void parallel_copy(std::span<const Copy> copies) {
  constexpr std::size_t kPieceBytes = 2U << 20U;
  std::vector<Copy> pieces;
  std::size_t total_bytes = 0;
  for (const auto& [into, from] : copies) {
    for (std::size_t at = 0; at < into.size(); at += kPieceBytes) {
      pieces.push_back({into.subspan(at, std::min(kPieceBytes, into.size() - at)), from + at});
    }
    total_bytes += into.size();
  }
  // A small copy is not worth a thread, and is best left in the cache.
  const std::size_t shares = total_bytes / (2 * kPieceBytes) + 1;
  const InterruptScope uninterrupted([] {});
  parallel_for(pieces.size(), std::min(compute_threads(), shares),
               [&](std::size_t piece, std::size_t /*worker*/) {
                 const auto& [into, from] = pieces[piece];
                 if (shares > 1) {
                   streaming_copy(into, from);
                 } else {
                   std::memcpy(into.data(), from, into.size());
                 }
               });
}

}  // namespace waypost
