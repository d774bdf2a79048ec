#include "format/index.hpp"

#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {

StorageNames::StorageNames(const Value& root) {
  walk(root, [&](const Value& node, const KeyPath& path) {
    const auto* tensor = node.get_if<Tensor>();
    if (tensor != nullptr && !paths_.contains(tensor->storage.get())) {
      paths_.emplace(tensor->storage.get(), quote(path_text(path)));
    }
  });
}

std::string StorageNames::describe(const Storage* storage, std::string_view record_name) const {
  const auto found = paths_.find(storage);
  return found == paths_.end() ? "record " + quote(record_name) : "tensor " + found->second;
}

}  // namespace waypost
