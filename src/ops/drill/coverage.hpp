// What the saves of a drill did not put to the test.
#pragma once

#include <string>
#include <vector>

#include "ops/drill/noise.hpp"
#include "ops/drill/reference.hpp"

namespace waypost::drill {

// Returns the entries that change from each run's first save to its last.
std::vector<Change> moving_entries(const Reference& reference);

// Returns whole sentences. `is_whole_job` says that the job ended by itself after these saves.
std::vector<std::string> describe_gaps(const Reference& reference, const Noise& noise,
                                       bool is_whole_job);

}  // namespace waypost::drill
