#include "format/torch/reader.hpp"

#include <algorithm>
#include <limits>

#include "format/torch/dialect.hpp"
#include "format/zip/reader.hpp"
#include "io/crc32.hpp"
#include "value/messages.hpp"
#include "value/numbers.hpp"

namespace waypost {
namespace {

constexpr std::string_view kDataFolder = "data/";

// The directory is gone, but our own headers and pickle can still say where the file stops.
void explain_truncation(const Source& source) {
  const auto entries = walk_own_entries(source, std::numeric_limits<std::size_t>::max());
  if (entries.empty() || entries.back().size <= source.size() - entries.back().data_offset) {
    return;
  }
  const std::string& name = entries.back().name;
  Index index;
  TorchDialect dialect;
  const Storage* storage = nullptr;
  if (name.starts_with(kDataFolder) && entries.size() > 2) {
    if (const auto pickle = read_own_entry(source, entries[1])) {
      index.root = parse_pickle(*pickle, dialect, index.cycles).root;
      const auto claim = dialect.claims().find(name.substr(kDataFolder.size()));
      storage = claim == dialect.claims().end() ? nullptr : claim->second.storage.get();
    }
  }
  fail<DamagedError>("the file is cut short after {} bytes, inside {}", source.size(),
                     StorageNames(index.root).describe(storage, name));
}

ZipIndex read_index(const Source& source) {
  try {
    return read_zip_index(source);
  } catch (const DamagedError&) {
    if (!ends_like_ours(source)) {
      explain_truncation(source);
    }
    throw;
  }
}

Frame frame_of(const std::string& bytes) {
  return {static_cast<std::uint32_t>(bytes.size()), crc32(bytes_of(bytes))};
}

std::vector<Blob> blobs_of(const ZipIndex& zip, const std::shared_ptr<const Source>& source,
                           bool ours) {
  std::vector<Blob> blobs;
  blobs.reserve(zip.entries.size());
  for (const ZipEntry& entry : zip.entries) {
    Blob& blob = blobs.emplace_back(
        Blob{entry.name, source, entry.data_offset, entry.stored_size, entry.size});
    blob.deflated = entry.deflated;
    if (ours || entry.crc != 0 || entry.size == 0) {  // torch can leave checksums out, as zeros.
      blob.crc = entry.crc;
    }
    if (zip.has_trailer) {
      blob.before = frame_of(local_header(entry));
      blob.after = frame_of(data_descriptor(entry));
    }
  }
  return blobs;
}

std::uint8_t number_width(DType dtype) {
  return static_cast<std::uint8_t>(item_size(dtype) / (is_complex(dtype) ? 2 : 1));
}

class Archive {
 public:
  Archive(Index& index, bool check) : index_(index), check_(check) {
    by_name_.reserve(index.blobs.size());
    for (Blob& blob : index.blobs) {
      if (!by_name_.emplace(blob.name, &blob).second) {
        fail<DamagedError>("there are two records named {}", quote(blob.name));
      }
    }
  }

  std::optional<std::string> text(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::nullopt
                                   : std::optional(read_blob_text(*found->second, check_));
  }

  void read_pickle() {
    const auto pickle = text("data.pkl");
    if (!pickle) {
      throw Error(
          "this is a TorchScript archive of torch 1.1 or older, which has no record 'data.pkl'; "
          "in torch 1.9, load it with torch.jit.load and save its state_dict() with torch.save");
    }
    byte_order_ = text("byteorder");
    if (byte_order_ && byte_order_ != "little" && byte_order_ != "big") {
      fail<DamagedError>("record 'byteorder' holds {}", quote(*byte_order_));
    }
    index_.root = parse(*pickle, kDataFolder);
    // Freezing or tracing a module can move its weights out of its attributes.
    const auto constants = text("constants.pkl");
    const auto* module = index_.root.get_if<Object>();
    if (constants && module != nullptr && module->state.kind() == Kind::Dict) {
      const Value tensors = parse(*constants, "constants/");
      if (tensors.kind() == Kind::Tuple && !tensors.as<Tuple>().items.empty()) {
        module->state.as<Dict>().entries.emplace_back("__constants__", tensors);
      }
    }
  }

 private:
  Value parse(const std::string& pickle, std::string_view folder) {
    TorchDialect dialect;
    Value root = parse_pickle(pickle, dialect, index_.cycles).root;
    for (const auto& [key, claim] : dialect.claims()) {
      bind(root, std::string(folder) + key, claim);
    }
    return root;
  }

  void bind(const Value& root, const std::string& name, const StorageClaim& claim) {
    const auto found = by_name_.find(name);
    if (found == by_name_.end() || found->second->size < claim.storage->size_bytes) {
      fail<DamagedError>("the bytes of {} are {}",
                         StorageNames(root).describe(claim.storage.get(), name),
                         found == by_name_.end() ? "missing" : "too few");
    }
    Blob& blob = *found->second;
    blob.storage = claim.storage;
    blob.storage->size_bytes = blob.size;
    blob.swap_width = byte_order_ == "big" ? number_width(claim.dtype) : 1;
    blob.width_of_unknown_order = byte_order_ ? 1 : number_width(claim.dtype);
  }

  Index& index_;
  bool check_;
  std::optional<std::string> byte_order_;
  std::unordered_map<std::string_view, Blob*> by_name_;
};

}  // namespace

Index index_torch_zip(const std::shared_ptr<const Source>& source, bool check) {
  const ZipIndex zip = read_index(*source);
  const bool ours = std::any_of(zip.entries.begin(), zip.entries.end(), [](const ZipEntry& entry) {
    return entry.name == kRecordEntry || entry.name == kDigestEntry;
  });
  Index index;
  index.blobs = blobs_of(zip, source, ours);
  index.checksummed = std::all_of(index.blobs.begin(), index.blobs.end(),
                                  [](const Blob& blob) { return blob.crc.has_value(); });
  Archive archive(index, check);
  // A trailer covers all that the digest does.
  if (ours && !zip.has_trailer && check && archive.text(kDigestEntry) != digest(zip.entries)) {
    fail<DamagedError>("a record was changed, added or removed: they do not match record {}",
                       quote(kDigestEntry));
  }
  archive.read_pickle();
  index.notes = archive.text(kNotesEntry).value_or("");
  index.info = archive.text(kInfoEntry).value_or("");
  return index;
}

}  // namespace waypost
