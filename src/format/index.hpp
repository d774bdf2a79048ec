// An Index is what a format's parser finds: the tree of values, and the blobs that hold the
// tensors' bytes. Indexing a file reads none of those bytes.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "format/blob.hpp"
#include "format/detect.hpp"
#include "value/cycle_guard.hpp"

namespace waypost {

struct Index {
  CycleGuard cycles;        // First, so that it is destroyed last.
  Value root;               // Storages that a blob holds have no data yet.
  std::vector<Blob> blobs;  // Grouped by source, and in file order.
  Format format = Format::TorchZip;
  bool checksummed = false;
  std::string notes;  // These two are as in Document.
  std::string info;

  // Takes over the blobs of a file whose values the caller has put under `root`.
  void absorb(Index part);
};

// Names stored bytes after the first tensor that uses them.
class StorageNames {
 public:
  explicit StorageNames(const Value& root);

  // Returns "tensor 'model.weight'", or else "record '<record_name>'".
  std::string describe(const Storage* storage, std::string_view record_name) const;
  // Says that the blob does not match its checksum.
  std::string mismatch(const Blob& blob) const;

 private:
  std::unordered_map<const Storage*, std::string> paths_;
};

}  // namespace waypost
