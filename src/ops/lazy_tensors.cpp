#include "ops/lazy_tensors.hpp"

#include <algorithm>
#include <array>

#include "io/threads.hpp"
#include "value/geometry.hpp"
#include "value/numbers.hpp"

namespace waypost {
namespace {

void drop_repeats_of(std::vector<Term>& terms) {
  std::vector<Tensor*> tensors;
  tensors.reserve(terms.size());
  for (Term& term : terms) {
    tensors.push_back(&term.tensor);
  }
  drop_repeats(tensors);
}

}  // namespace

Tensor LazyTensors::mean(std::vector<Term> terms, DType dtype) {
  Tensor result = terms.front().tensor;
  const bool aligned = std::all_of(terms.begin(), terms.end(), [&](const Term& term) {
    return term.tensor.offset == result.offset && term.tensor.strides == result.strides;
  });
  std::vector<ViewKey> views;
  std::uint64_t items = std::numeric_limits<std::uint64_t>::max();
  for (const Term& term : terms) {
    Tensor view = term.tensor;
    if (aligned) {
      view.offset = 0;
      view.shape = view.strides = {};
    }
    views.push_back(view_key(view));
    items = std::min(items, view.storage->size_bytes / item_size(view.dtype));
  }
  if (!aligned) {
    std::vector<Term> distinct = terms;
    drop_repeats_of(distinct);
    const Tensor::Shape& shape = distinct.front().tensor.shape;
    items = distinct.front().tensor.element_count();
    result.offset = 0;
    result.strides = row_major_strides(shape);
    for (std::size_t d = 0; d < shape.size(); ++d) {
      result.strides[d] = shape[d] == result.shape[d] ? result.strides[d] : 0;
    }
  }
  auto& storage = made_[{dtype, std::move(views)}];
  if (!storage) {
    storage = std::make_shared<Storage>(
        Storage{nullptr, items * item_size(dtype), result.storage->device, {}});
    recipes_.emplace(storage.get(), Recipe{storage, dtype, std::move(terms), aligned});
  }
  result.storage = storage;
  result.dtype = dtype;
  result.conjugated = result.negated = false;
  return result;
}

ExpansionBudget LazyTensors::budget() const {
  std::uint64_t largest = 0;
  for (const Input* input : inputs_) {
    largest = std::max(largest, input->stored_bytes());
  }
  return ExpansionBudget(largest);
}

template <class Sum>
void LazyTensors::combine(const std::vector<Term>& terms, DType dtype, std::uint64_t first,
                          std::span<std::byte> into, std::vector<Sum>& sums) {
  const DType stored = terms.front().tensor.dtype;
  const std::size_t per_item = numbers_per_item(dtype);
  const std::size_t items = into.size() / item_size(dtype);
  batch_.resize(items * item_size(stored));
  sums.assign(items * per_item, -0.0);  // Adding to it changes nothing, not even a zero's sign.
  std::array<double, 2048> room{};
  const auto slice_at = [&](std::size_t at) {
    return std::span(room).first(std::min(room.size(), sums.size() - at));
  };
  for (const Term& term : terms) {
    read_elements(*term.input, term.tensor, first, batch_);
    for (std::size_t at = 0; at < sums.size(); at += room.size()) {
      const auto slice = slice_at(at);
      decode_numbers(stored, &batch_[at / per_item * item_size(stored)], slice);
      for (std::size_t i = 0; i < slice.size(); ++i) {
        sums[at + i] += slice[i];
      }
    }
    poll_interrupt();
  }
  const auto count = static_cast<Sum>(terms.size());
  for (std::size_t at = 0; at < sums.size(); at += room.size()) {
    const auto slice = slice_at(at);
    for (std::size_t i = 0; i < slice.size(); ++i) {
      slice[i] = static_cast<double>(sums[at + i] / count);
    }
    encode_numbers(dtype, slice, &into[at / per_item * item_size(dtype)]);
  }
}

void LazyTensors::produce(const Tensor& view, std::uint64_t first, std::span<std::byte> into) {
  const auto found = recipes_.find(view.storage.get());
  if (found == recipes_.end()) {
    Tensor stored = view;
    stored.conjugated = stored.negated = false;  // The output keeps the flags.
    return read_elements(*inputs_.front(), stored, first, into);
  }
  const Recipe& recipe = found->second;
  std::vector<Term> terms = recipe.terms;
  if (recipe.aligned) {
    for (Term& term : terms) {
      term.tensor.offset = view.offset;
      term.tensor.shape = view.shape;
      term.tensor.strides = view.strides;
    }
  } else if (view.element_count() != terms.front().tensor.element_count()) {
    drop_repeats_of(terms);  // The view is the storage, and not the expanded tensor.
  }
  const DType stored = terms.front().tensor.dtype;
  if (terms.size() == 1 && stored == recipe.dtype) {
    return read_elements(*terms.front().input, terms.front().tensor, first, into);
  }
  const std::size_t batch_bytes = kBatchItems * item_size(recipe.dtype);
  for (std::size_t at = 0; at < into.size(); at += batch_bytes, first += kBatchItems) {
    const auto batch = into.subspan(at, std::min(batch_bytes, into.size() - at));
    if (is_double(stored) && terms.size() > 1) {
      combine(terms, recipe.dtype, first, batch, long_sums_);
    } else {
      combine(terms, recipe.dtype, first, batch, sums_);
    }
  }
}

void LazyTensors::feed(const std::shared_ptr<Buffer>& /*buffer*/,
                       std::span<const FeedRequest> requests) {
  for (const auto& [part, from, into] : requests) {
    produce(part->source, from / item_size(part->source.dtype), into);
  }
}

void LazyTensors::finish() {
  for (Input* input : inputs_) {
    input->check();
  }
}

void LazyTensors::read_into(std::span<const Destination> destinations) {
  std::vector<Destination> unchanged;
  for (const Destination& destination : destinations) {
    const auto found = recipes_.find(destination.storage);
    if (found == recipes_.end()) {
      unchanged.push_back(destination);
    } else if (destination.into != nullptr) {
      produce(whole_storage(found->second.storage, found->second.dtype), 0,
              {destination.into, destination.storage->size_bytes});
    }
  }
  inputs_.front()->reader().read_into(unchanged);
  finish();
}

}  // namespace waypost
