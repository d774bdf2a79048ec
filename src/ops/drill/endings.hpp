// What it means when a start of the job ends, fails or hangs before the save that the drill awaits.
// Each function sets the result, the summary, the causes and the output of `findings`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/drill/findings.hpp"
#include "ops/drill/start.hpp"

namespace waypost::drill {

// For the first trial, after `saves` saves.
void explain_unbroken_end(const Start& start, const Output& output, std::size_t saves,
                          Findings& findings);

// For a later trial, before any restart. The first trial got as far as `missing_step`.
void explain_unrepeated_end(const Start& start, const Output& output, std::int64_t missing_step,
                            Findings& findings);

void explain_restarted_end(const Start& start, const Output& output, std::int64_t restarted_after,
                           std::int64_t missing_step, Findings& findings);

}  // namespace waypost::drill
