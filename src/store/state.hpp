// A store's contents as plain values, which a checkpoint can hold.
#pragma once

#include "store/store.hpp"

namespace waypost::shm {

// The values by key, and the series under kSeriesKey. The versions are in its `_metadata`.
Value to_state_dict(std::span<const Store::Field> fields);

// Also takes a dict of values alone. Throws MismatchError.
std::vector<Store::Field> from_state_dict(const Value& state);

// Throws UsageError if a key is no string.
std::vector<Store::Field> to_fields(const Dict& values);

// Gives the fields' values by key, and their points as one list of (time, value) tuples.
Dict to_value_dict(std::span<const Store::Field> fields);
Value to_series(std::span<const Store::Field> fields);

}  // namespace waypost::shm
