#include "ops/expansion_budget.hpp"

#include <algorithm>

#include "value/messages.hpp"

namespace waypost {

ExpansionBudget::ExpansionBudget(std::uint64_t stored_bytes)
    : limit_((std::uint64_t{1} << 30U) + 64 * std::min(stored_bytes, std::uint64_t{1} << 56U)) {}

void ExpansionBudget::spend(std::uint64_t size_bytes, std::string_view key) {
  if (size_bytes > limit_ - spent_) {
    fail<LimitError>(
        "at tensor {}, views expand to more than 1 GiB plus 64 times what is stored; choose a "
        "part without them with --key, or in Python with key=",
        quote(key));
  }
  spent_ += size_bytes;
}

}  // namespace waypost
