// A store's contents as plain values, which a checkpoint can hold.
#pragma once

#include "store/store.hpp"

namespace waypost::shm {

// A state dict has the values by key, the series under kSeriesKey, and the versions in `_metadata`.
Value to_state_dict(std::span<const Store::Field> fields);

// `state` may also be a dict of values alone. Throws MismatchError.
std::vector<Store::Field> from_state_dict(const Value& state);

// Throws UsageError if a key is no string.
std::vector<Store::Field> to_fields(const Dict& values);

// Gives the fields' values by key, and their points as one list of (time, value) tuples.
Dict to_value_dict(std::span<const Store::Field> fields);
Value to_series(std::span<const Store::Field> fields);

}  // namespace waypost::shm
