// A checkpoint has diverged if a trained tensor holds NaN, and did not at the run's first save.
//
// Each record repeats which tensors did, so that this still holds once the first save is retired. A
// tensor that is saved clean drops out of that set, or a false start would excuse it for good.
#pragma once

#include <span>
#include <string>

#include "catalog/inventory.hpp"

namespace waypost {

// By how much `judge_divergence` can lengthen an encoded record.
inline constexpr std::size_t kDivergenceBytes = 1024;

inline constexpr std::string_view kRemedyForDivergence =
    "An exact resume will diverge again. Lower the rate in the script, and resume with the skip= "
    "that is then advised; or change the data order";

// Notes the verdict in the record of a save that is about to be committed. `with_nan` has the paths
// of its trained tensors that hold NaN. Without `may_excuse`, any of those is a divergence.
void judge_divergence(const Inventory& inventory, std::span<const std::string> with_nan,
                      Record& record, bool may_excuse = true);

// Warns if the newest checkpoint has diverged, unless the one before it had too.
void warn_of_divergence(const Inventory& inventory);

// The warning for a save that does not count as diverged, although NaN is widespread in it.
std::string early_divergence_text(const Path& folder);
// As in "'model.weight' holds NaN".
std::string divergence_text(const Record& record);
// The warning for a diverged checkpoint that is taken for want of another.
std::string no_good_checkpoint_text(const Path& path, const Record& record);

}  // namespace waypost
