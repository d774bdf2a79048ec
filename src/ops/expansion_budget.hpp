// A bound on the work that one file can ask for.
#pragma once

#include <cstdint>
#include <string_view>

namespace waypost {

// Views can make a small file stand for any number of values. This bounds the work on them.
class ExpansionBudget {
 public:
  explicit ExpansionBudget(std::uint64_t stored_bytes);

  // Throws LimitError, which names `key`, once too much has been asked for.
  void spend(std::uint64_t size_bytes, std::string_view key);
  std::uint64_t spent() const { return spent_; }

 private:
  std::uint64_t limit_;
  std::uint64_t spent_ = 0;
};

}  // namespace waypost
