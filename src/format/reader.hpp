// Loads a file in three steps: index it, let the caller allocate, and read into that memory.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "format/index.hpp"
#include "waypost/files.hpp"

namespace waypost {

enum class Check : std::uint8_t {
  Nothing,
  WhatIsRead,
  WholeFile,  // Also the tensors that nobody asked for.
};

inline Check check_if(bool verify) { return verify ? Check::WhatIsRead : Check::Nothing; }

struct Destination {
  const Storage* storage;
  std::byte* into;            // Room for the whole storage, or null to check it only.
  bool is_for_later = false;  // It is not even checked, since `read_parts` will read it.
};

struct StoragePart {
  const Storage* storage;
  std::uint64_t from;
  std::span<std::byte> into;
};

class BlobPartReader;

// Gives memory of its own to each storage under `root` that has none, and has `read` fill it.
void load_storages(const Value& root,
                   const std::function<void(std::span<const Destination>)>& read);

class DamagedFile : public DamagedError {
 public:
  DamagedFile(const std::string& name, std::string problem,
              std::string_view remedy = ". Use another copy, or an older checkpoint");

  // The problem is the message without the file's name or the remedy.
  const std::string& problem() const { return problem_; }
  // What a check of the file has to report.
  virtual Report report() const { return {false, {problem_}}; }

 private:
  std::string problem_;
};

// The file is in another program's format. It is a DamagedFile only so that every caller which
// cannot use the one passes over the other too.
class ForeignFile final : public DamagedFile {
 public:
  ForeignFile(const std::string& name, const ForeignFormat& format)
      : DamagedFile(name, format.what(), "") {}

  Report report() const override { return {false, {problem()}, true}; }
};

// Indexes a file, or the folder of a distributed checkpoint. Errors do not name `path`.
Index index_path(FileSystem& fs, const Path& path, bool check);

// A Reader reports damage as DamagedFile.
class Reader {
 public:
  // `path` is a file or a distributed checkpoint. `open_checkpoint` takes every other shape too.
  Reader(FileSystem& fs, const Path& path, Check check);
  Reader(std::string name, Check check, const std::function<Index()>& make_index);
  // `name` stands for the bytes in messages. Shards are looked for in `folder` of `fs`.
  Reader(const std::shared_ptr<const Source>& source, std::string name, Check check,
         FileSystem* fs = nullptr, const Path& folder = {});
  // The tensors of `resident` are in host memory already, and `map` shares that memory.
  Reader(Value resident, std::string name);

  const std::string& name() const { return name_; }
  const Index& index() const { return index_; }
  // The root's tensors have no data until they are read.
  const Value& root() const { return selected_; }

  // Narrows `root` to these top-level entries. Throws MismatchError if one is absent.
  void select(std::span<const std::string> keys);

  // Has the numbers read as big-endian if the file does not state its byte order.
  void assume_big_endian() {
    for (Blob& blob : index_.blobs) {
      blob.swap_width = std::max(blob.swap_width, blob.width_of_unknown_order);
    }
  }

  // On failure the contents of the destinations are unspecified.
  void read_into(std::span<const Destination> destinations) const;

  // The parts of one storage come in order and without gaps, over any number of calls with the same
  // `progress`. Damage to a storage shows only when its last part is read.
  void read_parts(std::span<const StoragePart> parts, BlobPartReader& progress) const;

  // Returns the start of each storage in a private mapping of the file, or null if it must be read.
  std::vector<std::shared_ptr<std::byte>> map(std::span<const Storage* const> storages) const;

  // Reads the storages under `root` into memory that the result owns.
  Value load() &&;
  // Gives up `root` as it is.
  Value take() &&;

  // Reads and checks every byte.
  Report verify() const;

 private:
  std::vector<std::string> describe(std::span<const Blob* const> damaged) const;
  void require_sound(const std::function<std::vector<const Blob*>()>& read) const;

  std::string name_;
  Check check_;
  Index index_;
  Value selected_;
  bool resident_ = false;
};

// These report damage to the structure as a problem too, and throw IoError if a read fails.
Report verify_opened(const std::function<Reader()>& open);
Report verify_file(FileSystem& fs, const Path& path);

}  // namespace waypost
