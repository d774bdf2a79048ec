// How the commands that write a file report it.
#pragma once

#include "json_output.hpp"
#include "ops/conversion.hpp"

namespace waypost::cli {

void print_written(const Output& output, const Written& written);
Json written_json(const Output& output, const Written& written);

}  // namespace waypost::cli
