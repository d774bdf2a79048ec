// The files of a store, and the two locks on each. Nobody ever waits for either.
#pragma once

#include <memory>
#include <string>

#include "store/home.hpp"
#include "store/mapping.hpp"

namespace waypost::shm {

// Says that a file which nothing refers to yet is a live writer's. It costs no descriptor, since
// one write may hold thousands.
using Claim = std::unique_ptr<Mapping>;

// Null if the file is gone, or another has claimed it.
Claim claim_segment(const Home& home, const std::string& file);

// A new file whose pages are all reserved, so that writing to it cannot raise SIGBUS.
// Null if a sweep took it first; try another name. Throws IoError, leaving nothing.
Claim create_segment(const Home& home, const std::string& file, std::uint64_t size_bytes);

// Null if the file is gone.
std::shared_ptr<Mapping> share_segment(const Home& home, const std::string& file);

// A private mapping. While it lives, here or in a forked child, the file is pinned.
// Null if the file no longer has this name.
std::shared_ptr<Mapping> pin_segment(const Home& home, const std::string& file);

// Once a file is renamed, the answer can only turn from true to false.
bool is_pinned(const Descriptor& file);

}  // namespace waypost::shm
