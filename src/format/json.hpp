// JSON as Values, with the order of keys kept.
#pragma once

#include <string_view>

#include "waypost/value.hpp"

namespace waypost {

// `what` names the text in errors. Throws DamagedError or LimitError.
Value parse_json(std::string_view text, std::string_view what);

// The result includes the quotes. Throws UsageError unless `text` is Unicode.
std::string json_string(std::string_view text);

}  // namespace waypost
