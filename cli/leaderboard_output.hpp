// How `ls` shows the runs below a folder.
#pragma once

#include "json_output.hpp"
#include "ops/leaderboard.hpp"

namespace waypost::cli {

// `shown` is the folder as the user wrote it.
void print_leaderboard(const std::string& shown, const Path& folder, const Leaderboard& board);

// Adds to the JSON of the folder's own listing.
void add_leaderboard_json(Json& json, const Path& folder, const Leaderboard& board);

}  // namespace waypost::cli
