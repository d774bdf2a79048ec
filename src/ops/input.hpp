// A checkpoint whose tensors are read piece by piece, in bounded memory.
#pragma once

#include <unordered_map>

#include "format/reader.hpp"
#include "format/zip/inflater.hpp"
#include "ops/expansion_budget.hpp"

namespace waypost {

// For one thread at a time. Nothing that was read may be trusted until `check` has returned.
class Input {
 public:
  // `key` is a dotted path that narrows `root`. Reads no tensor's bytes.
  Input(FileSystem& fs, const Path& path, const std::optional<std::string>& key);

  Reader& reader() { return reader_; }
  const std::string& name() const { return reader_.name(); }
  const Value& root() const { return root_; }
  // Of all the file's storages, once inflated.
  std::uint64_t stored_bytes() const { return stored_bytes_; }

  // Whole items of one of the file's storages, little-endian.
  void read(const Storage& storage, std::uint64_t offset, std::span<std::byte> into);

  // Call before giving the tensors other storages, so that damage can still be named by its key.
  void keep_names() { names_.emplace(reader_.root()); }

  // Throws DamagedError unless every storage that was read matches its checksum.
  void check();

 private:
  struct Stored {
    const Blob* blob;
    bool touched = false;
    std::uint64_t checked = 0;  // `crc` covers this many bytes, as they were read in order.
    std::uint32_t crc = 0;
    std::optional<std::uint64_t> spilled_at{};
  };

  void read_stored(Stored& stored, std::uint64_t offset, std::span<std::byte> into);
  void read_deflated(Stored& stored, std::uint64_t offset, std::span<std::byte> into);
  void start_inflating(const Blob& blob);
  void inflate(std::span<std::byte> into);
  void spill(Stored& stored);
  [[noreturn]] void fail_on(const Blob& blob) const;

  FileSystem& fs_;
  Reader reader_;
  Value root_;
  std::unordered_map<const Storage*, Stored> stored_;
  std::uint64_t stored_bytes_ = 0;
  std::optional<StorageNames> names_;

  std::unique_ptr<Inflater> inflater_;
  const Blob* inflating_ = nullptr;
  std::uint64_t inflated_ = 0;
  std::unique_ptr<File> spill_;  // Deflated storages that were not read from start to end.
  std::uint64_t spill_bytes_ = 0;
};

}  // namespace waypost
