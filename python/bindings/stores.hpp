// What the bindings of a store, and of its rows, share.
#pragma once

#include "loading.hpp"
#include "plain_values.hpp"
#include "store/store.hpp"

namespace waypost::bindings {

std::string to_key(nb::handle key);

// `store` is the name that messages give.
Loader loader_of(Value value, const std::string& store);
// Returns a scalar as itself, and anything else as a Loader.
Any from_value(Value value, const std::string& store);

void bind_rows(nb::module_& module, nb::class_<shm::Store>& type);

}  // namespace waypost::bindings
