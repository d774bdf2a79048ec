#include "format/dcp/reader.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "format/dcp/items.hpp"
#include "format/dcp/joining.hpp"
#include "format/pickle/numpy.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

// Stock DCP keeps no outline, only the path of each entry.
class Unflattener {
 public:
  explicit Unflattener(std::size_t entries) : spare_slots_(entries * 16 + 65536) {}

  Value root() const { return root_; }

  void set(const std::vector<Value>& path, Value value) {
    if (path.empty() || path.size() > kMaxNesting) {
      throw MismatchError("a path is empty or too long");
    }
    Value holder = root_;
    for (std::size_t i = 0; i + 1 < path.size(); ++i) {
      Value& child = slot(holder, path[i]);
      if (child.is_none()) {
        child = path[i + 1].kind() == Kind::Int ? Value(List{}) : Value(Dict{});
        made_.insert(child.identity());
      } else if (!made_.contains(child.identity())) {
        throw MismatchError("one entry lies inside another");
      }
      holder = Value(child);
    }
    Value& leaf = slot(holder, path.back());
    if (!leaf.is_none()) {
      throw MismatchError("two entries have one path");
    }
    leaf = std::move(value);
  }

 private:
  Value& slot(const Value& holder, const Value& key) {
    if (key.kind() == Kind::Int) {
      auto& items = holder.as<List>().items;
      const auto index = static_cast<std::uint64_t>(key.as_int());
      if (index >= items.size()) {
        if (index - items.size() >= spare_slots_) {
          throw MismatchError("a list is far longer than its entries");
        }
        spare_slots_ -= index + 1 - items.size();
        items.resize(index + 1);
      }
      return items[index];
    }
    auto& entries = holder.as<Dict>().entries;
    const auto [position, fresh] =
        positions_.try_emplace({holder.identity(), key.as_string()}, entries.size());
    if (fresh) {
      entries.emplace_back(key, Value());
    }
    return entries[position->second].second;
  }

  Value root_ = Dict{};
  std::uint64_t spare_slots_;
  std::set<const void*> made_;
  std::map<std::pair<const void*, std::string>, std::size_t> positions_;
};

class DcpIndexer {
 public:
  DcpIndexer(FileSystem& fs, const Path& folder, const DcpMetadata& metadata, bool check,
             const RankView* view)
      : metadata_(metadata),
        check_(check),
        view_(view),
        items_(fs, folder, metadata.attempt, check) {}

  Index run() && {
    index_.format = Format::Distributed;
    index_.checksummed = true;
    if (metadata_.attempt.empty()) {
      unflatten();
    } else {
      fill_outline();
    }
    std::move(items_).hand_over(index_);
    lower_numpy_arrays(index_.root);
    return std::move(index_);
  }

 private:
  void unflatten() {
    Unflattener state(metadata_.entries.size());
    for (const DcpEntry& entry : metadata_.entries) {
      const auto* path = entry.path.get_if<Tuple>();
      state.set(path != nullptr ? path->items : std::vector<Value>{entry.key}, value_of(entry));
    }
    index_.root = state.root();
  }

  const DcpItems::Member& member_of(std::int64_t rank) {
    const auto stored = std::ranges::find_if(
        metadata_.entries, [](const DcpEntry& entry) { return !entry.chunks.empty(); });
    const auto generation = stored == metadata_.entries.end()
                                ? std::nullopt
                                : dcp_generation_of(stored->chunks.front().file);
    return items_.member(dcp_member_name(rank, generation.value_or(0)));
  }

  void fill_outline() {
    const DcpItems::Member& first = member_of(0);
    index_.root = outline_of(first.index);
    index_.notes = first.index.notes;
    index_.info = first.index.info;
    auto& top = index_.root.as<Dict>().entries;
    if (view_ != nullptr) {
      std::erase_if(top, [](const auto& entry) { return key_text(entry.first) == kRanksEntry; });
    }
    std::unordered_map<std::string_view, const DcpEntry*> by_key;
    for (const DcpEntry& entry : metadata_.entries) {
      by_key.emplace(entry.key, &entry);
    }
    const auto take = [&](std::string_view key) {
      const auto entry = by_key.extract(key);
      if (entry.empty()) {
        fail<MismatchError>("it lacks {}", quote(key));
      }
      return value_of(*entry.mapped());
    };
    std::vector<Value> containers;
    walk(index_.root, [&](const Value& node, const KeyPath&) { containers.push_back(node); });
    for (const Value& container : containers) {
      for_each_child(container, [&](Value& child, const Value& /*key*/) {
        if (child.kind() == Kind::String && child.as_string().starts_with('\0')) {
          child = take(std::string_view(child.as_string()).substr(1));
        }
      });
    }
    if (view_ != nullptr && view_->world_size == first.author.world_size) {
      const Value own = take(compose("{}.{}", kRanksEntry, view_->rank));
      top.insert(top.end(), own.as<Dict>().entries.begin(), own.as<Dict>().entries.end());
      index_.notes = member_of(view_->rank).index.notes;
    }
  }

  Box wanted_box(const DcpEntry& entry) const {
    if (view_ != nullptr) {
      const auto block = view_->blocks.find(entry.key);
      if (block != view_->blocks.end() && block->second.shape == entry.shape) {
        return block->second.box;
      }
    }
    return {Tensor::Shape(entry.shape.size()), entry.shape};
  }

  Value value_of(const DcpEntry& entry) {
    if (!entry.dtype) {
      return items_.item(entry.key, entry.chunks.front()).index.root;
    }
    const Box wanted = wanted_box(entry);
    if (volume(wanted) == 0) {
      for (const DcpChunk& chunk : entry.chunks) {
        if (view_ == nullptr) {
          items_.item(entry.key, chunk);
        }
      }
      return Tensor::zeros(*entry.dtype, wanted.sizes);
    }
    std::vector<StoredChunk> chunks;
    std::vector<const void*> origins;
    std::uint64_t covered = 0;
    std::uint64_t scrambled = 0;
    for (const DcpChunk& chunk : entry.chunks) {
      if (const auto common = intersection(wanted, chunk.box)) {
        const Index& item = items_.item(entry.key, chunk).index;
        if (chunk.box == wanted && item.root.kind() != Kind::Tensor) {
          return item.root;  // Such as a sparse tensor, which is never split.
        }
        chunks.push_back(stored_chunk(entry, chunk, item));
        if (chunk.box == wanted) {
          return item.root;
        }
        origins.push_back(&item);
        covered += volume(*common);
        scrambled += scrambled_volume(*common);
      }
    }
    if (covered != volume(wanted) || scrambled != scrambled_volume(wanted)) {
      fail<MismatchError>("the chunks of tensor {} do not fill it", quote(entry.key));
    }
    Value& joined = joined_[{std::move(origins), wanted.offsets, wanted.sizes}];
    if (joined.is_none()) {
      joined = join(entry.key, *entry.dtype, wanted, std::move(chunks));
    }
    return joined;
  }

  static StoredChunk stored_chunk(const DcpEntry& entry, const DcpChunk& chunk, const Index& item) {
    const auto& tensor = item.root.as<Tensor>();
    const auto blob = std::find_if(item.blobs.begin(), item.blobs.end(), [&](const Blob& each) {
      return each.storage == tensor.storage;
    });
    if (blob == item.blobs.end() || tensor.dtype != entry.dtype ||
        tensor.shape != chunk.box.sizes) {
      fail<MismatchError>("a chunk of tensor {} in {} is not as described", quote(entry.key),
                          quote(chunk.file));
    }
    return {chunk.box, tensor, *blob};
  }

  Tensor join(const std::string& key, DType dtype, const Box& box,
              std::vector<StoredChunk> chunks) {
    for (const StoredChunk& chunk : chunks) {
      if (chunk.tensor.conjugated || chunk.tensor.negated || is_quantized(dtype)) {
        fail<Error>("the chunks of tensor {} are quantized or lazily negated, and cannot be joined",
                    quote(key));
      }
    }
    Tensor tensor = Tensor::view(nullptr, dtype, box.sizes);
    const std::uint64_t size = tensor.size_bytes();
    constexpr std::uint64_t kMostGrowth = 8;
    if (size > kMostGrowth * items_.stored_bytes() - joined_bytes_) {
      fail<LimitError>("at tensor {}, the chunks stand for far more than is stored", quote(key));
    }
    joined_bytes_ += size;
    tensor.storage->size_bytes = size;
    Blob& blob = index_.blobs.emplace_back(
        Blob{key, joined_source(box, dtype, std::move(chunks), check_, room_), 0, size, size});
    blob.storage = tensor.storage;
    blob.joined = true;
    return tensor;
  }

  const DcpMetadata& metadata_;
  bool check_;
  const RankView* view_;
  Index index_;
  DcpItems items_;
  std::shared_ptr<JoiningRoom> room_ = std::make_shared<JoiningRoom>();
  // Each joined tensor is made once, so that tied tensors stay tied.
  std::map<std::tuple<std::vector<const void*>, Tensor::Shape, Tensor::Shape>, Value> joined_;
  std::uint64_t joined_bytes_ = 0;
};

}  // namespace

DcpMetadata read_dcp_metadata(FileSystem& fs, const Path& folder) {
  fs.revalidate(folder / kDcpMetadataName);
  const auto info = fs.stat(folder / kDcpMetadataName, Links::Resolve);
  if (!info) {
    fs.list(folder);  // A folder that is not there is no damage.
    fail<DamagedError>("{} is missing; was the save or a copy cut off?", quote(kDcpMetadataName));
  }
  if (info->size >= kMaxPickleBytes) {
    fail<LimitError>("{} is larger than 4 GiB", quote(kDcpMetadataName));
  }
  const auto source = open_source(fs, folder / kDcpMetadataName);
  return parse_dcp_metadata(source->read_string(0, source->size()));
}

Index index_dcp(FileSystem& fs, const Path& folder, const DcpMetadata& metadata, bool check,
                const RankView* view) {
  try {
    return DcpIndexer(fs, folder, metadata, check, view).run();
  } catch (const MismatchError& error) {
    fail<DamagedError>("{} does not fit the items: {}", quote(kDcpMetadataName), error.what());
  }
}

}  // namespace waypost
