// A segment is one file of a store. It has two locks, and nobody ever waits for either: a writer's
// claim keeps a sweep from removing the file, and a reader's pin keeps a writer from reusing it.
#pragma once

#include <memory>
#include <string>

#include "store/home.hpp"
#include "store/mapping.hpp"

namespace waypost::shm {

// A claim is held through a mapping and costs no descriptor, since one write may hold thousands.
using Claim = std::unique_ptr<Mapping>;

// Returns null if the file is gone, or another has claimed it.
Claim claim_segment(const Home& home, const std::string& file);

// Creates a file whose pages are all reserved, so that writing to it cannot raise SIGBUS. Returns
// null if a sweep took the file first; try another name. Throws IoError, leaving nothing.
Claim create_segment(const Home& home, const std::string& file, std::uint64_t size_bytes);

// Returns a shared mapping, or null if the file is gone.
std::shared_ptr<Mapping> share_segment(const Home& home, const std::string& file);

// Returns a private mapping, or null if the file no longer has this name. The file is pinned while
// the mapping lives, here or in a forked child.
std::shared_ptr<Mapping> pin_segment(const Home& home, const std::string& file);

// Once a file is renamed, the answer can only turn from true to false.
bool is_pinned(const Descriptor& file);

}  // namespace waypost::shm
