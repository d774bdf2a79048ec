#include "ops/input.hpp"

#include <cstring>

#include "foreign/opening.hpp"
#include "ops/tree.hpp"
#include "run/files.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

Reader open_reader(FileSystem& fs, const Path& path, const std::optional<std::string>& key) {
  await_saves_to(path);
  return open_checkpoint(fs, path, Check::WhatIsRead,
                         key ? std::span(&*key, 1) : std::span<const std::string>());
}

}  // namespace

Input::Input(FileSystem& fs, const Path& path, const std::optional<std::string>& key)
    : reader_(open_reader(fs, path, key)),
      root_(key ? subtree(reader_.root(), *key, reader_.name()) : reader_.root()),
      inflater_(fs) {
  for (const Blob& blob : reader_.index().blobs) {
    if (blob.storage) {
      decoded_.try_emplace(blob.storage.get(), blob, inflater_, true);
    }
  }
  for (const auto& storage : storages_in(reader_.root())) {
    stored_bytes_ += storage->size_bytes;
  }
}

void Input::read(const Storage& storage, std::uint64_t offset, std::span<std::byte> into) {
  if (storage.data != nullptr) {  // It came inside the pickle.
    std::memcpy(into.data(), storage.data + offset, into.size());
  } else {
    decoded_.at(&storage).read(offset, into, Cache::Use);
  }
}

void Input::check() {
  std::vector<BlobRead> unchecked;
  for (const Blob& blob : reader_.index().blobs) {
    const DecodedBlob* bytes = blob.storage ? &decoded_.at(blob.storage.get()) : nullptr;
    if (bytes != nullptr && bytes->was_read() && bytes->is_damaged()) {
      fail_on(blob);
    }
    if (bytes == nullptr ? blob.crc.has_value() : bytes->was_read() && !bytes->is_checked()) {
      unchecked.push_back({&blob, nullptr});
    }
  }
  if (const auto damaged = read_blobs(unchecked, true); !damaged.empty()) {
    fail_on(*damaged.front());
  }
}

void Input::fail_on(const Blob& blob) const {
  const StorageNames names = names_ ? *names_ : StorageNames(reader_.root());
  throw DamagedFile(name(), names.mismatch(blob));
}

}  // namespace waypost
