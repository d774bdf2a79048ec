// The configs of several runs, side by side.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ops/listing.hpp"

namespace waypost {

// A config by dotted keys, as in "optimizer.lr". A list is one value.
using FlatConfig = std::map<std::string, Value>;

// The config in a folder's latest checkpoint, or Lightning's hyperparameters. Empty if there is
// none, or if it cannot be read.
FlatConfig read_flat_config(const Folder& folder, const Listing& listing);

// The keys that some configs lack, or give different values, sorted. Empty configs do not count.
std::vector<std::string> differing_keys(std::span<const FlatConfig* const> configs);

}  // namespace waypost
