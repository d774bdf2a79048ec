// Keep rules, from Python.
#pragma once

#include "common.hpp"
#include "waypost/keep.hpp"

namespace waypost::bindings {

std::vector<KeepRule> to_rules(const nb::list& keep);

}  // namespace waypost::bindings
