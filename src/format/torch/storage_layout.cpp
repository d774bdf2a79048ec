#include "format/torch/storage_layout.hpp"

#include <algorithm>
#include <limits>
#include <tuple>
#include <unordered_map>

#include "value/dtype_table.hpp"
#include "value/geometry.hpp"

namespace waypost {
namespace {

// Host tensors are compared by address, and the others by their offset in a storage. Tensors in
// different spaces never overlap.
struct Reach {
  const Tensor* tensor;
  std::size_t index;
  std::uintptr_t space;
  std::uint64_t begin;
  std::uint64_t end;

  auto family() const {
    return std::tuple(space, tensor->dtype, tensor->role == Tensor::Role::NumPy,
                      begin % item_size(tensor->dtype));
  }
  auto view() const { return std::tie(begin, tensor->shape, tensor->strides); }
};

Reach reach_of(const Tensor& tensor, std::size_t index) {
  const bool host = tensor.storage->data != nullptr;
  const std::uint64_t begin =
      host ? reinterpret_cast<std::uintptr_t>(tensor.data())
           : static_cast<std::uint64_t>(tensor.offset) * item_size(tensor.dtype);
  const auto space = host ? 0 : reinterpret_cast<std::uintptr_t>(tensor.storage.get());
  return {&tensor, index, space, begin, begin + span_bytes(tensor)};
}

void place_group(std::span<const Reach> group, std::uint64_t end, StorageLayout& layout) {
  const auto is_new_view = [&](std::size_t i) {
    return i == 0 || group[i].view() != group[i - 1].view();
  };
  const std::uint64_t span = end - group.front().begin;
  std::uint64_t together = 0;
  for (std::size_t i = 0; i < group.size() && together < span; ++i) {
    together += is_new_view(i) ? group[i].tensor->size_bytes() : 0;
  }
  const Tensor& first = *group.front().tensor;
  const bool shared = span <= together;
  if (shared) {
    layout.records.push_back(flat_view(first.storage, first.dtype, span, first.offset));
  }
  const std::size_t shared_record = layout.records.size() - 1;
  const Reach* last_apart = nullptr;
  for (const Reach& reach : group) {
    // A bare storage is always the whole of its record.
    const bool is_part =
        reach.tensor->role == Tensor::Role::Storage && reach.end - reach.begin < span;
    if (shared && !is_part) {
      const std::uint64_t offset = (reach.begin - group.front().begin) / item_size(first.dtype);
      layout.placements[reach.index] = {shared_record, static_cast<std::int64_t>(offset), false};
      continue;
    }
    if (last_apart == nullptr || last_apart->view() != reach.view()) {
      layout.records.push_back(*reach.tensor);
    }
    last_apart = &reach;
    layout.placements[reach.index] = {layout.records.size() - 1, 0, true};
  }
}

// The order of addresses differs from run to run, and that of the file should not.
void order_by_first_use(StorageLayout& layout) {
  constexpr std::size_t kUnused = std::numeric_limits<std::size_t>::max();
  std::vector<std::size_t> renumbered(layout.records.size(), kUnused);
  std::vector<Tensor> ordered;
  ordered.reserve(layout.records.size());
  for (Placement& placement : layout.placements) {
    if (renumbered[placement.record] == kUnused) {
      renumbered[placement.record] = ordered.size();
      ordered.push_back(std::move(layout.records[placement.record]));
    }
    placement.record = renumbered[placement.record];
  }
  layout.records = std::move(ordered);
}

}  // namespace

StorageLayout lay_out(std::span<const Tensor* const> tensors,
                      const std::unordered_set<const Tensor*>& unshared) {
  StorageLayout layout;
  layout.records.reserve(tensors.size());
  layout.placements.resize(tensors.size());
  std::vector<Reach> reaches;
  reaches.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = *tensors[i];
    if (tensor.element_count() == 0) {
      layout.placements[i] = {layout.records.size(), 0, true};
      layout.records.push_back(flat_view(tensor.storage, tensor.dtype, 0));
    } else if (values_per_item(tensor.dtype) > 1) {  // Its offset and strides split bytes.
      layout.placements[i] = {layout.records.size(), tensor.offset, false};
      layout.records.push_back(whole_storage(tensor.storage, DType::UInt8));
    } else {
      reaches.push_back(reach_of(tensor, i));
      if (unshared.contains(&tensor)) {
        reaches.back().space = reinterpret_cast<std::uintptr_t>(&tensor);
      }
    }
  }
  std::sort(reaches.begin(), reaches.end(), [](const Reach& a, const Reach& b) {
    return a.family() != b.family() ? a.family() < b.family() : a.view() < b.view();
  });
  for (std::size_t first = 0; first < reaches.size();) {
    std::uint64_t end = reaches[first].end;
    std::size_t next = first + 1;
    for (; next < reaches.size() && reaches[next].begin < end &&
           reaches[next].family() == reaches[first].family();
         ++next) {
      end = std::max(end, reaches[next].end);
    }
    place_group(std::span(reaches).subspan(first, next - first), end, layout);
    first = next;
  }
  order_by_first_use(layout);
  return layout;
}

StorageLayout lay_out_as_stored(std::span<const Tensor* const> tensors) {
  StorageLayout layout;
  std::unordered_map<const Storage*, std::size_t> records;
  for (const Tensor* tensor : tensors) {
    const auto [record, fresh] = records.try_emplace(tensor->storage.get(), layout.records.size());
    if (fresh) {
      layout.records.push_back(whole_storage(tensor->storage, DType::UInt8));
    }
    layout.placements.push_back({record->second, tensor->offset});
  }
  return layout;
}

}  // namespace waypost
