#include "format/index.hpp"

#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {

void Index::absorb(Index part) {
  cycles.absorb(part.cycles);
  checksummed = checksummed && part.checksummed;
  std::move(part.blobs.begin(), part.blobs.end(), std::back_inserter(blobs));
}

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

std::string StorageNames::mismatch(const Blob& blob) const {
  return (blob.is_whole_file ? "member " + quote(blob.name)
                             : describe(blob.storage.get(), blob.name)) +
         " does not match its checksum";
}

}  // namespace waypost
