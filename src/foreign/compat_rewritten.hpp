// A group is rewritten when the user has replaced each of its files with a sound checkpoint file,
// as `torch.save` over an edited model does. That is no damage, so a compat class goes on with it.
// A group with only some files replaced holds files of two saves, and stays damaged.
#pragma once

#include "catalog/catalog.hpp"

namespace waypost {

// Reads the files of a group only if there are signs of a change. False if they cannot be read.
bool is_rewritten(const Folder& folder, const Entry& entry);

// Makes the manifest of each rewritten group describe its new files. The group keeps its commit
// number, and so its age and its pin. Durable on return. No transaction may be open.
void record_rewritten_groups(Catalog& catalog);

}  // namespace waypost
