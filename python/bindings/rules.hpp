// Keep rules, from Python.
#pragma once

#include "common.hpp"
#include "waypost/keep.hpp"

namespace waypost::bindings {

using KeepRules = ListOf<KeepRule>;

std::vector<KeepRule> to_rules(const KeepRules& keep);

}  // namespace waypost::bindings
