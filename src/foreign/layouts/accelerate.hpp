// One folder that Accelerate's `save_state` wrote.
#pragma once

#include <span>

#include "foreign/layouts/survey.hpp"

namespace waypost::layouts {

// Whether Accelerate or its example scripts give a save such a name, as in "checkpoint_3".
bool has_accelerate_name(std::string_view name);

// Whether the folder `path`, which holds `names`, is such a save, even one that was cut off.
bool is_accelerate_checkpoint(const Path& path, std::span<const std::string> names);

// This also takes one that was cut off so early that only the saves beside it tell.
bool is_listed_accelerate_checkpoint(const Folder& checkpoint);

// The files of that folder, and what shows that its save did not finish.
Found examine_accelerate_checkpoint(const Folder& checkpoint);

}  // namespace waypost::layouts
