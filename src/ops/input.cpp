#include "ops/input.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "foreign/opening.hpp"
#include "io/crc32.hpp"
#include "io/durable.hpp"
#include "io/threads.hpp"
#include "io/transfer.hpp"
#include "ops/tree.hpp"
#include "run/files.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kSliceBytes = 256U << 10U;

Reader open_reader(FileSystem& fs, const Path& path, const std::optional<std::string>& key) {
  await_saves_to(path);
  return open_checkpoint(fs, path, Check::WhatIsRead,
                         key ? std::span(&*key, 1) : std::span<const std::string>());
}

bool is_framed_soundly(const Blob& blob) {
  const auto matches = [&](std::uint64_t offset, const Frame& frame) {
    return crc32(bytes_of(blob.source->read_string(offset, frame.size))) == frame.crc;
  };
  return matches(blob.offset - blob.before.size, blob.before) &&
         matches(blob.offset + blob.stored_size, blob.after);
}

void check_moved(bool whole) {
  if (!whole) {
    throw IoError(EIO, std::filesystem::temp_directory_path(), "a temporary file ended early");
  }
}

}  // namespace

Input::Input(FileSystem& fs, const Path& path, const std::optional<std::string>& key)
    : fs_(fs),
      reader_(open_reader(fs, path, key)),
      root_(key ? subtree(reader_.root(), *key, reader_.name()) : reader_.root()) {
  for (const Blob& blob : reader_.index().blobs) {
    if (blob.storage) {
      stored_.emplace(blob.storage.get(), Stored{&blob});
    }
  }
  for (const auto& storage : reader_.storages()) {
    stored_bytes_ += storage->size_bytes;
  }
}

void Input::read(const Storage& storage, std::uint64_t offset, std::span<std::byte> into) {
  if (storage.data != nullptr) {  // It came inside the pickle.
    std::memcpy(into.data(), storage.data + offset, into.size());
    return;
  }
  Stored& stored = stored_.at(&storage);
  const std::size_t width = stored.blob->swap_width;
  const std::uint64_t start = offset / width * width;
  const std::uint64_t end = std::min(round_up(offset + into.size(), width), storage.size_bytes);
  if (start == offset && end == offset + into.size()) {
    return read_stored(stored, offset, into);
  }
  std::vector<std::byte> wider(end - start);  // A narrow view of big-endian numbers.
  read_stored(stored, start, wider);
  std::memcpy(into.data(), &wider[offset - start], into.size());
}

void Input::read_stored(Stored& stored, std::uint64_t offset, std::span<std::byte> into) {
  const Blob& blob = *stored.blob;
  if (blob.deflated) {
    read_deflated(stored, offset, into);
  } else {
    blob.source->read(blob.offset + offset, into, Cache::Use);
  }
  stored.touched = true;
  if (blob.crc && offset == stored.checked) {
    stored.crc = crc32(into, stored.crc);
    stored.checked += into.size();
  }
  if (blob.swap_width > 1) {
    swap_bytes(into, blob.swap_width);
  }
}

void Input::read_deflated(Stored& stored, std::uint64_t offset, std::span<std::byte> into) {
  if (!stored.touched && offset == 0) {
    start_inflating(*stored.blob);
  }
  if (!stored.spilled_at) {
    if (inflating_ == stored.blob && inflated_ == offset) {
      return inflate(into);
    }
    spill(stored);  // Inflating from the start for each piece would take quadratic time.
  }
  check_moved(move_all(
      stored.spilled_at.value_or(0) + offset, into,
      [&](std::uint64_t at, auto bytes) { return spill_->read_some(at, bytes, Cache::Use); }));
}

void Input::start_inflating(const Blob& blob) {
  inflater_ = std::make_unique<Inflater>(*blob.source, blob.offset, blob.stored_size);
  inflating_ = &blob;
  inflated_ = 0;
}

void Input::inflate(std::span<std::byte> into) {
  if (!inflater_->read(into)) {
    fail_on(*inflating_);
  }
  inflated_ += into.size();
}

void Input::spill(Stored& stored) {
  if (!spill_) {
    const ScratchGuard name(
        fs_, scratch_path(std::filesystem::temp_directory_path() / "inflated", Scratch::File));
    spill_ = fs_.open(name.path(), OpenMode::Create);
  }
  start_inflating(*stored.blob);
  stored.spilled_at = spill_bytes_;
  std::vector<std::byte> slice;
  while (inflated_ < stored.blob->size) {
    slice.resize(std::min(kSliceBytes, stored.blob->size - inflated_));
    inflate(slice);
    check_moved(move_all(spill_bytes_, std::span(slice), [&](std::uint64_t at, auto bytes) {
      return spill_->write_some(at, bytes, Cache::Use);
    }));
    spill_bytes_ += slice.size();
    poll_interrupt();
  }
}

void Input::check() {
  std::vector<BlobRead> unchecked;
  for (const Blob& blob : reader_.index().blobs) {
    const Stored* stored = blob.storage ? &stored_.at(blob.storage.get()) : nullptr;
    if (!blob.crc || (stored != nullptr && !stored->touched)) {
      continue;
    }
    if (stored == nullptr || stored->checked < blob.size) {
      unchecked.push_back({&blob, nullptr});
    } else if (stored->crc != *blob.crc || !is_framed_soundly(blob)) {
      fail_on(blob);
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
