// Values cross to and from Python as a pickle and a table of tensors. In the pickle each tensor is
// a slot, which is its index in that table. Python's own pickler and unpickler handle everything
// else.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "format/pickle/safe_set.hpp"
#include "value/cycle_guard.hpp"

namespace waypost {

// The Python module whose functions mark slots and placeholders.
inline constexpr std::string_view kSlotModule = "waypost._slots";

// `table` holds a Tensor for each slot.
Value from_slots(std::string_view pickle, std::span<const Value> table, CycleGuard& cycles);

struct Slotted {
  std::string pickle;  // Each slot is a persistent id: its index in `table`.
  std::vector<const Tensor*> table;
  std::vector<std::size_t> storage_numbers;  // For each slot. Storages count up by first use.
};

// The nodes in `opaque` become inert placeholders. The table points into `root`.
Slotted to_slots(const Value& root, const std::unordered_set<const void*>& opaque);

// Vets `root` first, unless there is no `allowed`. What lies outside the safe set becomes a
// placeholder if `opaque`, and otherwise throws an UnsafeError that names `file`.
Slotted to_vetted_slots(const Value& root, const std::optional<AllowedNames>& allowed, bool opaque,
                        const std::string& file);

// Whether allocating the storage already makes the tensor, which saves most of a small one's cost.
bool is_whole_storage(const Tensor& tensor);

}  // namespace waypost
