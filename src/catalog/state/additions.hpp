// Additions are lines of the journal that lie in files of their own, in `.waypost/additions`. A
// process leaves one when the journal's file is another machine's to append to. Each is written
// whole, never changed, and has a name that is never used again, so no cache can show it wrongly.
#pragma once

#include <map>
#include <set>
#include <string>

#include "catalog/state/locks.hpp"

namespace waypost {

// Additions are read in the order of their names, and so of `number`.
std::string addition_name(std::uint64_t number);

class Additions {
 public:
  explicit Additions(Folder folder) : folder_(std::move(folder)) {}

  // Reads the files that are new, and forgets those that are gone.
  void refresh();
  // Each file's text by its name, oldest first.
  const std::map<std::string, std::string>& files() const { return files_; }

  // Durable on return.
  void add(const MetadataLock& lock, const std::string& lines);
  // Removes the files that were read. Their lines must be durable in the journal's own file.
  void clear(const MetadataLock& lock);

 private:
  Folder folder_;
  std::map<std::string, std::string> files_;
  std::set<std::string> stuck_;  // Cleared, but not this user's to remove.
};

}  // namespace waypost
