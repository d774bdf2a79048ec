// Recognizes the calls and persistent ids by which torch pickles tensors.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "format/pickle/reader.hpp"

namespace waypost {

// Ends the key of a storage whose tensors were NumPy arrays. To torch, keys mean nothing.
inline constexpr std::string_view kNumPyKeySuffix = ".numpy";

// A storage that the pickle mentions. Its size is what the pickle claims.
struct StorageClaim {
  std::shared_ptr<Storage> storage;
  DType dtype;
};

class TorchDialect : public PickleDialect {
 public:
  Value persistent(const Value& id) override;
  std::optional<Value> fold(const Object& call) override;

  // The claims are keyed by the storage's name in the pickle.
  const std::unordered_map<std::string, StorageClaim>& claims() const { return claims_; }

 private:
  Tensor rebuild_tensor(std::string_view function, const std::vector<Value>& args) const;
  std::optional<Value> rebuild_from_type(const std::vector<Value>& args);

  std::unordered_map<std::string, StorageClaim> claims_;
  std::unordered_set<const Storage*> numpy_storages_;
};

}  // namespace waypost
