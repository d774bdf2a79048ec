#include "format/reader.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "format/blob_parts.hpp"
#include "format/dcp/reader.hpp"
#include "format/detect.hpp"
#include "format/pickle/numpy.hpp"
#include "format/safetensors/reader.hpp"
#include "format/shards.hpp"
#include "format/torch/legacy_reader.hpp"
#include "format/torch/reader.hpp"
#include "format/torch/stream.hpp"
#include "io/parallel_copy.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

// Several saves to one open file leave several zip files in it. Such a file loads as the first of
// them, as it does when it is open, and `verify` checks them all.
Index index_torch_zips(const std::shared_ptr<const Source>& source, bool check) {
  try {
    return index_torch_zip(source, check);
  } catch (const DamagedError&) {
    const auto files = split_into_zip_files(source);
    if (files.empty()) {
      throw;
    }
    Index index = index_torch_zip(files.front(), check);
    for (const auto& later : std::span(files).subspan(1)) {
      index.absorb(index_torch_zip(later, check));
    }
    return index;
  }
}

// Shards are looked for in `folder`, if there is an `fs`.
Index index_source(const std::shared_ptr<const Source>& source, bool check, FileSystem* fs,
                   const Path& folder) {
  const Format format = detect_format(*source);
  if (format == Format::ShardIndex && fs == nullptr) {
    throw NoCheckpoint("this is an index of shards, which only its path can lead to");
  }
  const auto index_shard = [&](const Path& name) {
    return index_source(open_source(*fs, folder / name), check, nullptr, {});
  };
  Index index = format == Format::TorchZip      ? index_torch_zips(source, check)
                : format == Format::TorchLegacy ? index_torch_legacy(source)
                : format == Format::Safetensors ? index_safetensors(source, check)
                                                : index_shards(*source, index_shard);
  index.format = format;
  lower_numpy_arrays(index.root);  // Its walk also bounds the nesting.
  return index;
}

template <class Work>
auto naming_the_file(const std::string& name, const Work& work) {
  try {
    return work();
  } catch (const ForeignFormat& format) {
    throw ForeignFile(name, format);
  } catch (const NoCheckpoint& error) {
    throw DamagedFile(name, error.what(), "");
  } catch (const DamagedError& error) {
    throw DamagedFile(name, error.what());
  } catch (const LimitError& error) {
    fail<LimitError>("cannot load {}: {}", name, error.what());
  }
}

}  // namespace

DamagedFile::DamagedFile(const std::string& name, std::string problem, std::string_view remedy)
    : DamagedError(compose("cannot load {}: {}{}", name, problem, remedy)),
      problem_(std::move(problem)) {}

Index index_path(FileSystem& fs, const Path& path, bool check) {
  return is_dcp_folder(fs, path)
             ? index_dcp(fs, path, read_dcp_metadata(fs, path), check)
             : index_source(open_source(fs, path), check, &fs, path.parent_path());
}

Reader::Reader(FileSystem& fs, const Path& path, Check check)
    : Reader(quote_path(path), check,
             [&] { return index_path(fs, path, check != Check::Nothing); }) {}

Reader::Reader(std::string name, Check check, const std::function<Index()>& make_index)
    : name_(std::move(name)),
      check_(check),
      index_(naming_the_file(name_, make_index)),
      selected_(index_.root) {}

Reader::Reader(const std::shared_ptr<const Source>& source, std::string name, Check check,
               FileSystem* fs, const Path& folder)
    : Reader(std::move(name), check,
             [&] { return index_source(source, check != Check::Nothing, fs, folder); }) {}

Reader::Reader(Value resident, std::string name)
    : name_(std::move(name)), check_(Check::Nothing), selected_(resident), resident_(true) {
  index_.root = std::move(resident);
}

void Reader::select(std::span<const std::string> keys) {
  const auto* all = index_.root.get_if<Dict>();
  if (all == nullptr) {
    fail<MismatchError>("{} holds {}, which has no top-level keys to choose from", name_,
                        kind_name(index_.root.kind()));
  }
  const std::unordered_set<std::string_view> wanted(keys.begin(), keys.end());
  std::unordered_set<std::string> found;
  Dict chosen;
  chosen.ordered = all->ordered;
  chosen.attributes = all->attributes;
  for (const Dict::Entry& entry : all->entries) {
    if (std::string key = key_text(entry.first); wanted.contains(key)) {
      found.insert(std::move(key));
      chosen.entries.push_back(entry);
    }
  }
  for (const std::string& key : keys) {
    if (!found.contains(key)) {
      fail<MismatchError>("{} has no entry {}; it has {}", name_, quote(key),
                          quote_some(key_texts(*all)));
    }
  }
  selected_ = std::move(chosen);
}

void Reader::read_into(std::span<const Destination> destinations) const {
  std::unordered_map<const Storage*, const Destination*> wanted;
  wanted.reserve(destinations.size());
  std::vector<Copy> copies;
  for (const Destination& destination : destinations) {
    const auto& [storage, into, is_for_later] = destination;
    wanted.emplace(storage, &destination);
    if (into != nullptr && storage->data != nullptr && into != storage->data) {
      copies.push_back({{into, storage->size_bytes}, storage->data});  // No blob holds it.
    }
  }
  parallel_copy(copies);
  std::vector<BlobRead> reads;
  for (const Blob& blob : index_.blobs) {
    const auto found = wanted.find(blob.storage.get());
    const bool is_wanted = found != wanted.end();
    if (is_wanted && found->second->is_for_later) {
      continue;
    }
    std::byte* into = is_wanted ? found->second->into : nullptr;
    const bool checked =
        check_ == Check::WholeFile || (check_ == Check::WhatIsRead && (is_wanted || !blob.storage));
    // Reading a joined blob is what checks the blobs that it is made of.
    if (into != nullptr || (checked && (blob.crc || (blob.joined && is_wanted)))) {
      reads.push_back({&blob, into});
    }
  }
  require_sound([&] { return read_blobs(reads, check_ != Check::Nothing); });
}

void Reader::read_parts(std::span<const StoragePart> parts, BlobPartReader& progress) const {
  std::unordered_map<const Storage*, const Blob*> blobs;
  for (const StoragePart& part : parts) {
    blobs.emplace(part.storage, nullptr);
  }
  for (const Blob& blob : index_.blobs) {
    if (const auto found = blobs.find(blob.storage.get()); found != blobs.end()) {
      found->second = &blob;
    }
  }
  std::vector<Copy> copies;
  std::vector<BlobPart> reads;
  for (const auto& [storage, from, into] : parts) {
    if (const Blob* blob = blobs.at(storage)) {
      reads.push_back({blob, from, into});
    } else if (storage->data != nullptr) {
      copies.push_back({into, storage->data + from});
    }
  }
  parallel_copy(copies);
  require_sound([&] { return progress.read(reads, check_ != Check::Nothing); });
}

// `read` returns the blobs that failed their checks.
void Reader::require_sound(const std::function<std::vector<const Blob*>()>& read) const {
  naming_the_file(name_, [&] {
    const auto damaged = read();
    if (!damaged.empty()) {
      const std::size_t more = damaged.size() - 1;
      fail<DamagedError>("{}{}", describe(std::span(damaged).first(1)).front(),
                         more == 0 ? "" : compose(", and nor do {} more", more));
    }
  });
}

std::vector<std::shared_ptr<std::byte>> Reader::map(
    std::span<const Storage* const> storages) const {
  constexpr std::uint64_t kWidestNumber = 8;
  std::unordered_map<const Storage*, const Blob*> blobs;
  for (const Blob& blob : index_.blobs) {
    if (!blob.deflated && blob.swap_width == 1 && blob.size > 0 &&
        blob.offset % kWidestNumber == 0) {
      blobs.emplace(blob.storage.get(), &blob);
    }
  }
  std::unordered_map<const Source*, std::shared_ptr<std::byte>> files;
  std::vector<std::shared_ptr<std::byte>> starts(storages.size());
  for (std::size_t i = 0; i < storages.size(); ++i) {
    if (resident_ && storages[i]->size_bytes > 0) {
      starts[i] = {storages[i]->owner, storages[i]->data};
    } else if (const auto found = blobs.find(storages[i]); found != blobs.end()) {
      const Blob& blob = *found->second;
      auto& file = files[blob.source.get()];
      file = file ? file : blob.source->map();
      starts[i] = file ? std::shared_ptr<std::byte>(file, file.get() + blob.offset) : nullptr;
    }
  }
  return starts;
}

void load_storages(const Value& root,
                   const std::function<void(std::span<const Destination>)>& read) {
  auto storages = storages_in(root);
  std::erase_if(storages, [](const auto& storage) { return storage->data != nullptr; });
  std::vector<Destination> destinations;
  for (const auto& storage : storages) {
    const auto memory = allocate_storage(storage->size_bytes);
    storage->owner = memory->owner;
    destinations.push_back({storage.get(), memory->data});
  }
  read(destinations);
  for (std::size_t i = 0; i < storages.size(); ++i) {
    storages[i]->data = destinations[i].into;  // Any earlier, and `read` would take it for loaded.
  }
}

Value Reader::load() && {
  load_storages(selected_, [&](auto destinations) { read_into(destinations); });
  return std::move(*this).take();
}

Value Reader::take() && {
  index_.root = Value();
  return std::move(index_.cycles).attach_to(std::move(selected_));
}

Report Reader::verify() const {
  std::vector<BlobRead> reads;
  reads.reserve(index_.blobs.size());
  for (const Blob& blob : index_.blobs) {
    if (!blob.joined) {
      reads.push_back({&blob, nullptr});
    }
  }
  return {index_.checksummed,
          naming_the_file(name_, [&] { return describe(read_blobs(reads, true)); })};
}

std::vector<std::string> Reader::describe(std::span<const Blob* const> damaged) const {
  std::vector<std::string> problems;
  const StorageNames names(damaged.empty() ? Value() : index_.root);
  for (const Blob* blob : damaged) {
    problems.push_back(names.mismatch(*blob));
  }
  return problems;
}

Report verify_opened(const std::function<Reader()>& open) {
  try {
    return open().verify();
  } catch (const DamagedFile& error) {
    return error.report();
  }
}

Report verify_file(FileSystem& fs, const Path& path) {
  return verify_opened([&] { return Reader(fs, path, Check::WholeFile); });
}

}  // namespace waypost
