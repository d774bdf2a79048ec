#include "format/torch/legacy_reader.hpp"

#include <algorithm>

#include "format/little_endian.hpp"
#include "format/torch/dialect.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

struct Pickles {
  Index index;
  TorchDialect dialect;
  std::vector<std::string> keys;  // Of the storages, in file order.
  std::uint64_t size_bytes = 0;
};

void parse_pickles(std::string_view bytes, Pickles& pickles) {
  const auto next = [&] {
    ParsedPickle parsed =
        parse_pickle(bytes.substr(pickles.size_bytes), pickles.dialect, pickles.index.cycles);
    pickles.size_bytes += parsed.size_bytes;
    return std::move(parsed.root);
  };
  next();  // The magic number, which told the format.
  constexpr std::int64_t kVersion = 1001;
  if (const Value version = next(); version.kind() != Kind::Int || version.as_int() != kVersion) {
    throw DamagedError("the version record is not that of torch's legacy format");
  }
  next();  // Facts about the machine, which torch ignores too: storages are always little-endian.
  pickles.index.root = next();
  try {
    const Value keys = next();
    for (const Value& key : keys.as<List>().items) {
      if (pickles.keys.size() == pickles.dialect.claims().size() ||
          !pickles.dialect.claims().contains(key.as_string())) {
        fail<DamagedError>("the storage record {} belongs to no tensor", quote(key.as_string()));
      }
      pickles.keys.push_back(key.as_string());
    }
  } catch (const MismatchError& error) {
    fail<DamagedError>("the record that lists the storages is malformed: {}", error.what());
  }
}

// Nothing says how long the pickles are, so read more until they are whole.
std::unique_ptr<Pickles> read_pickles(const Source& source) {
  for (std::uint64_t size = 64U << 10U;; size = std::min(size * 4, kMaxPickleBytes)) {
    auto pickles = std::make_unique<Pickles>();
    try {
      parse_pickles(source.read_string(0, size), *pickles);
      return pickles;
    } catch (const EndsEarly&) {
      if (size >= source.size()) {
        throw DamagedError("the file is cut short, inside its pickle record");
      }
      if (size == kMaxPickleBytes) {
        throw LimitError("the pickle is larger than 4 GiB");
      }
    }
  }
}

}  // namespace

std::uint64_t legacy_file_size(const Source& source) {
  const auto pickles = read_pickles(source);
  std::uint64_t size = pickles->size_bytes;
  for (const auto& [key, claim] : pickles->dialect.claims()) {
    size = std::min(source.size(), size + sizeof(std::uint64_t) + claim.storage->size_bytes);
  }
  return size;
}

Index index_torch_legacy(const std::shared_ptr<const Source>& source) {
  const auto pickles = read_pickles(*source);
  Index& index = pickles->index;
  auto unread = pickles->dialect.claims();
  std::uint64_t position = pickles->size_bytes;
  for (const std::string& key : pickles->keys) {
    const auto claim = unread.extract(key);
    if (claim.empty()) {
      fail<DamagedError>("the storage record {} is listed twice", quote(key));
    }
    const auto& [storage, dtype] = claim.mapped();
    const std::string count = source->read_string(position, sizeof(std::uint64_t));
    position += count.size();
    const std::uint64_t size = storage->size_bytes;
    if (count.size() < sizeof(std::uint64_t) || size > source->size() - position) {
      fail<DamagedError>("the file is cut short after {} bytes, inside {}", source->size(),
                         StorageNames(index.root).describe(storage.get(), key));
    }
    if (Cursor(count, "a count").get<std::uint64_t>() != size / item_size(dtype)) {
      fail<DamagedError>("the stored length of {} is not the one in the pickle",
                         StorageNames(index.root).describe(storage.get(), key));
    }
    index.blobs.emplace_back(Blob{key, source, position, size, size}).storage = storage;
    position += size;
  }
  if (!unread.empty()) {
    const auto& [key, claim] = *unread.begin();
    fail<DamagedError>("the bytes of {} are missing",
                       StorageNames(index.root).describe(claim.storage.get(), key));
  }
  return std::move(index);
}

}  // namespace waypost
