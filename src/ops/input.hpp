// An Input is a checkpoint whose tensors are read piece by piece, in bounded memory.
#pragma once

#include <unordered_map>

#include "format/decoding.hpp"
#include "format/reader.hpp"
#include "ops/expansion_budget.hpp"

namespace waypost {

// One thread at a time may use an Input. Nothing that was read is trusted until `check` returns.
class Input {
 public:
  // `key` is a dotted path that narrows `root`. Reads no tensor's bytes.
  Input(FileSystem& fs, const Path& path, const std::optional<std::string>& key);

  Reader& reader() { return reader_; }
  const std::string& name() const { return reader_.name(); }
  const Value& root() const { return root_; }
  // This is the size of all the checkpoint's storages, once inflated.
  std::uint64_t stored_bytes() const { return stored_bytes_; }

  // Reads whole items of one of the checkpoint's storages, in little-endian order.
  void read(const Storage& storage, std::uint64_t offset, std::span<std::byte> into);

  // Call before giving the tensors other storages, so that damage can still be named by its key.
  void keep_names() { names_.emplace(reader_.root()); }

  // Throws DamagedError unless every storage that was read matches its checksum.
  void check();

 private:
  [[noreturn]] void fail_on(const Blob& blob) const;

  Reader reader_;
  Value root_;
  Inflater inflater_;
  std::unordered_map<const Storage*, DecodedBlob> decoded_;
  std::uint64_t stored_bytes_ = 0;
  std::optional<StorageNames> names_;
};

}  // namespace waypost
