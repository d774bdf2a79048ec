// Copying a stored value's tensors into the caller's.
#pragma once

#include <map>
#include <mutex>

#include "store/store.hpp"

namespace waypost::shm {

// Remembers which version each set of tensors has. Safe from any thread.
class Puller {
 public:
  bool pull(Store& store, const std::string& key, const Value& into);

 private:
  // By the storage of the first tensor, which no later one can be taken for.
  using Versions = std::map<std::weak_ptr<Storage>, std::uint64_t, std::owner_less<>>;

  std::mutex mutex_;
  std::map<std::string, Versions> pulled_;
};

}  // namespace waypost::shm
