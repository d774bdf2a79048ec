// To import files is to make a checkpoint of what another program left in a catalog's folder.
#pragma once

#include "catalog/catalog.hpp"

namespace waypost {

// The checkpoint becomes the newest. The draft has a name: that of the one file for Shape::File.
// Changes no file, and is durable on return. Retires nothing, and leaves the links, since a better
// one may follow.
void import_files(Catalog& catalog, Draft draft, std::span<const std::string> files);

}  // namespace waypost
