// Keep rules as text: for people, and as `waypost prune --keep` takes them.
#pragma once

#include <string>
#include <string_view>

#include "waypost/keep.hpp"

namespace waypost {

// As in "Best(3, val_loss, min)".
std::string rule_text(const KeepRule& rule);

// As in "best:3:val_loss:min". Parsing throws UsageError.
std::string rule_argument(const KeepRule& rule);
KeepRule parse_rule(std::string_view argument);

}  // namespace waypost
