#include "format/safetensors/writer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "format/json.hpp"
#include "format/little_endian.hpp"
#include "format/safetensors/layout.hpp"
#include "io/crc32.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

const Tensor& checked_tensor(const Value& key, const Value& value) {
  const auto* tensor = value.get_if<Tensor>();
  std::optional<std::string> problem;
  if (key.kind() != Kind::String || key.as_string() == kMetadataKey) {
    problem = "is not a string, or is the reserved name";
  } else if (tensor == nullptr) {
    problem = compose("holds {}", kind_name(value.kind()));
  } else if (dtype_info(tensor->dtype).safetensors_name.empty() ||
             (tensor->dtype == DType::Float4E2M1FNX2 && tensor->shape.empty())) {
    problem = compose("has the dtype {}", dtype_name(tensor->dtype));
  } else if (tensor->conjugated || tensor->negated) {
    problem = "is a conjugate or negative view";
  } else {
    problem = geometry_problem(*tensor);
  }
  if (problem) {
    fail<UsageError>(
        "safetensors holds only plain tensors under flat names, but {} {}; save a state dict, or "
        "use a '.pt' name",
        quote(key_text(key)), *problem);
  }
  return *tensor;
}

std::string traits_text(std::span<const std::size_t> by_name,
                        std::span<const Tensor* const> tensors) {
  using View = std::tuple<const void*, std::int64_t, DType, bool, Tensor::Shape, Tensor::Shape>;
  std::map<View, std::size_t> first_use;
  std::string text;
  for (std::size_t rank = 0; rank < by_name.size(); ++rank) {
    const Tensor& tensor = *tensors[by_name[rank]];
    const bool numpy = tensor.role == Tensor::Role::NumPy;
    const bool host = tensor.storage->data != nullptr;
    const View view{host ? static_cast<const void*>(tensor.data()) : tensor.storage.get(),
                    host ? 0 : tensor.offset,
                    tensor.dtype,
                    numpy,
                    tensor.shape,
                    tensor.strides};
    const std::size_t twin = first_use.try_emplace(view, rank).first->second;
    text += numpy ? "n" : "";
    text += twin == rank || tensor.element_count() == 0 ? "," : std::to_string(twin) + ",";
  }
  return text.substr(0, text.find_last_not_of(',') + 1);
}

class SafetensorsFraming final : public Framing {
 public:
  // `parts[i]` is the position of entry i in the data.
  SafetensorsFraming(std::vector<SafetensorsEntry> entries, std::vector<std::size_t> parts,
                     std::string traits)
      : entries_(std::move(entries)),
        parts_(std::move(parts)),
        traits_(std::move(traits)),
        size_(head(std::vector<std::uint32_t>(entries_.size())).size()) {}

  std::uint64_t size() const { return size_; }

  void write(std::uint64_t offset, std::span<std::byte> window,
             std::span<const std::uint32_t> /*crcs*/) override {
    if (offset < size_) {
      std::memset(window.data(), 0, std::min(size_ - offset, window.size()));
    }
  }

  std::string head(std::span<const std::uint32_t> crcs) const override {
    std::string listed;
    for (const std::size_t i : order_by_name(entries_)) {
      listed += crc_text(crcs[parts_[i]]);
    }
    const std::string version = std::to_string(kFormatVersion);
    // transformers asks for the format.
    std::string json =
        compose(R"({{"{}":{{"format":"pt","{}":"{}","{}":"{}","{}":"{}","{}":"{}"}})", kMetadataKey,
                kVersionKey, version, kCrcsKey, listed, kTraitsKey, traits_, kDigestKey,
                safetensors_digest(entries_, {"pt", version, listed, traits_}));
    for (const SafetensorsEntry& entry : entries_) {
      Tensor::Shape shape = entry.shape;
      if (entry.dtype == DType::Float4E2M1FNX2) {
        shape.back() *= 2;
      }
      json += compose(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                      json_string(entry.name), dtype_info(entry.dtype).safetensors_name,
                      fmt::join(shape, ","), entry.offset, entry.offset + entry.size);
    }
    json += '}';
    json.resize(round_up(json.size(), sizeof(std::uint64_t)), ' ');
    std::string bytes;
    put<std::uint64_t>(bytes, json.size());
    return bytes + json;
  }

 private:
  std::vector<SafetensorsEntry> entries_;
  std::vector<std::size_t> parts_;
  std::string traits_;
  std::uint64_t size_;
};

}  // namespace

Plan plan_safetensors(const Value& root) {
  if (root.kind() != Kind::Dict) {
    fail<UsageError>("safetensors holds a dict of tensors, and not {}; use a '.pt' name",
                     kind_name(root.kind()));
  }
  std::vector<const Tensor*> tensors;
  std::vector<SafetensorsEntry> entries;
  for (const auto& [key, value] : root.as<Dict>().entries) {
    const Tensor& tensor = *tensors.emplace_back(&checked_tensor(key, value));
    entries.push_back({key.as_string(), tensor.dtype, tensor.shape, 0, tensor.size_bytes()});
  }
  const std::vector<std::size_t> by_name = order_by_name(entries);
  if (const std::string* name = repeated_name(entries, by_name)) {
    fail<UsageError>("there are two tensors named {}", quote(*name));
  }

  // The widest first, which aligns them all without the gaps that the format forbids.
  std::vector<std::size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return item_size(entries[a].dtype) > item_size(entries[b].dtype);
  });
  Plan plan;
  std::vector<std::size_t> parts(entries.size());
  for (const std::size_t i : order) {
    parts[i] = plan.parts.size();
    entries[i].offset = plan.size;
    plan.parts.push_back({plan.size, entries[i].size, *tensors[i]});
    if (__builtin_add_overflow(plan.size, entries[i].size, &plan.size) || plan.size >> 62U != 0) {
      throw LimitError("the tensors, once expanded, are larger than any file can be");
    }
  }
  auto framing = std::make_unique<SafetensorsFraming>(std::move(entries), std::move(parts),
                                                      traits_text(by_name, tensors));
  if (framing->size() > kMaxSafetensorsHeaderBytes) {
    throw LimitError("there are too many tensors for a safetensors header; use a '.pt' name");
  }
  for (Part& part : plan.parts) {
    part.offset += framing->size();
  }
  plan.size += framing->size();
  plan.framing = std::move(framing);
  return plan;
}

}  // namespace waypost
