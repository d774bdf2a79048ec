// Carries out the keep rules in a folder: moves the links, checks survivors, and retires.
#pragma once

#include <set>

#include "catalog/inventory.hpp"
#include "catalog/retention.hpp"

namespace waypost {

// For one thread at a time.
class Keeper {
 public:
  explicit Keeper(Inventory& inventory) : inventory_(inventory) {}

  // For a writer that has just opened the folder. Deletes no checkpoint.
  void recover(bool alone);

  // For after a commit. Trouble here cannot undo the save, so it warns, and is tried again next
  // time.
  void tidy();

  // Records that every byte was checked. An empty `problem` means that it is sound.
  void note_verified(const std::string& name, const std::string& problem);

 private:
  // Null once the retiring is done; otherwise a survivor to verify first.
  const Entry* retire_or_doubt();
  void record_history();
  bool move_links();
  void retire(std::span<const Entry* const> entries);
  void destroy_remains();
  void warn_once(const std::string& message);
  template <class Work>
  void or_warn(const char* what, const Work& work);

  Inventory& inventory_;
  std::vector<Path> remains_;
  std::uint64_t recorded_through_ = 0;
  std::set<std::string> warned_;
};

}  // namespace waypost
