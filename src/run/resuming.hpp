// Chooses the checkpoint that a run goes on from, and moves the run's position there.
#pragma once

#include <functional>

#include "catalog/catalog.hpp"
#include "catalog/lineage.hpp"
#include "format/reader.hpp"
#include "waypost/run.hpp"

namespace waypost {

// Applies a checkpoint to the caller's objects. A DamagedFile from it moves on to the next
// candidate, so it must read all that it needs before it changes anything.
using Restore = std::function<void(Reader&)>;
// The same for a caller who opens the checkpoint itself, and may read only part of it.
using Visit = std::function<void(const Path&)>;

// For one resume, while no save is under way.
class Resumer {
 public:
  Resumer(Catalog& catalog, Position& position) : catalog_(catalog), position_(position) {}

  // Both give nothing in a new run, warn of what they pass over, and throw DamagedError if every
  // candidate is damaged.
  std::optional<Checkpoint> resume(const Selector& source, const Restore& restore);
  std::optional<Checkpoint> resume_by_path(const Selector& source, const Visit& visit);

 private:
  void catch_up();
  std::optional<Checkpoint> resume_own(const Selector& source, const Visit& visit);
  std::string attempt(const Entry& entry, const Visit& visit);
  Checkpoint resume_file(const Path& path, const Restore& restore);
  Checkpoint resume_named(const Path& link, const Visit& visit);

  Catalog& catalog_;
  Position& position_;
};

}  // namespace waypost
