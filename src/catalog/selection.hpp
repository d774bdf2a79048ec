// Works out which checkpoints a Selector means, and falls back from one to the next past damage.
#pragma once

#include <functional>
#include <vector>

#include "catalog/inventory.hpp"
#include "waypost/run.hpp"

namespace waypost {

// Whether the selector asks for the newest checkpoint, so that all of a run's are candidates.
bool is_latest(const Selector& selector);

// The file that a selector names outright, if it does.
std::optional<Path> named_path(const Selector& selector);

// The run's own entry for a file: under its name, through a link, or as a copy. Null if none.
const Entry* entry_for(const Inventory& inventory, const Path& path);
// The same, given the record that the file holds.
const Entry* entry_for(const Inventory& inventory, const Path& path,
                       const std::optional<Record>& record);

// In order of preference, with those believed damaged in their places. Empty only for "latest" or
// "best" in a run with no checkpoints; any other miss is a UsageError.
std::vector<const Entry*> candidates(const Inventory& inventory, const Selector& selector);

// The same for a resume, for which "latest" means the diverged last, and no slim one. Throws
// DamagedError if only slim ones are left.
std::vector<const Entry*> candidates_to_resume(const Inventory& inventory,
                                               const Selector& selector);
// What to do when "latest" finds nothing sound to resume from.
std::string remedy_for_lost_run(const Inventory& inventory);
// A line for each diverged checkpoint that would otherwise have been taken in place of `chosen`.
std::string diverged_before(const Inventory& inventory, Which which, const Entry& chosen);

// The first of the candidates that is not known to be damaged. Throws UsageError.
const Entry& choose_usable(const Inventory& inventory, const Selector& selector);

// Every resume goes by this, whatever the shape of its checkpoints and wherever they lie.
class Fallback {
 public:
  // Tries a candidate by its position. It returns why that one is damaged, or an empty string to
  // take it. Only damage is a reason to fall back, so other trouble is thrown.
  using Attempt = std::function<std::string(std::size_t)>;

  // Tries the candidates in order, until one is taken.
  Fallback(std::span<const std::string> names, const Attempt& attempt);

  const std::optional<std::size_t>& chosen() const { return chosen_; }
  // A line for each candidate that was passed over. The caller must pass that on, in a warning.
  const std::string& passed_over() const { return passed_over_; }
  // Throws DamagedError if there were candidates, and none was taken.
  void require_sound(std::string_view action, std::string_view remedy) const;

 private:
  std::optional<std::size_t> chosen_;
  std::string passed_over_;
};

std::vector<std::string> names_of(Entries entries);

}  // namespace waypost
