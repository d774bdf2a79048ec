#include "store/payload.hpp"

#include <bit>
#include <cstring>

#include "format/pickle/slots.hpp"
#include "format/reader.hpp"
#include "format/torch/writer.hpp"
#include "io/parallel_copy.hpp"
#include "io/parallel_write.hpp"
#include "value/geometry.hpp"
#include "value/walk.hpp"

namespace waypost::shm {
namespace {

Value view_torch_file(const std::shared_ptr<std::byte>& start, std::uint64_t size_bytes) {
  Reader reader(memory_source({start.get(), size_bytes}), "a stored value", Check::Nothing);
  for (const Blob& blob : reader.index().blobs) {
    if (blob.storage) {
      *blob.storage = {start.get() + blob.offset, blob.storage->size_bytes, "cpu", start};
    }
  }
  return std::move(reader).take();
}

}  // namespace

Payload::Payload(const Value& value) {
  using Form = Item::Form;
  if (value.kind() == Kind::Bool) {
    item_ = {Form::Bool, value.as_bool() ? 1U : 0U};
  } else if (value.kind() == Kind::Int) {
    item_ = {Form::Int, static_cast<std::uint64_t>(value.as_int())};
  } else if (value.kind() == Kind::Float) {
    item_ = {Form::Float, std::bit_cast<std::uint64_t>(value.as_float())};
  } else if (!value.is_none() && !storages_in(value).empty()) {
    plan_ = plan_torch_file({value});
    item_ = {Form::TorchFile, plan_.size};
  } else if (!value.is_none()) {
    std::string pickle = to_slots(value, {}).pickle;
    item_ = {Form::Pickle, pickle.size(), 0, std::move(pickle)};
  }
}

Item Payload::to_inline_item(Feeder* feeder) && {
  if (item_.form == Item::Form::TorchFile) {
    item_.bytes.resize(plan_.size);
    write_unchecked(plan_, std::as_writable_bytes(std::span(item_.bytes)), feeder);
  }
  return std::move(item_);
}

Item Payload::to_block_item(std::uint64_t block, std::span<std::byte> memory, Feeder* feeder) && {
  if (item_.form == Item::Form::TorchFile) {
    write_unchecked(plan_, memory.first(plan_.size), feeder);
  } else {
    std::memcpy(memory.data(), item_.bytes.data(), item_.bytes.size());
  }
  return {item_.form, item_.number, block};
}

void Payload::pack_into(std::span<std::byte> memory, Feeder* feeder) && {
  memory.back() = static_cast<std::byte>(std::move(*this).to_block_item(0, memory, feeder).form);
}

Value unpack(const Item& item, const std::shared_ptr<Mapping>& block) {
  switch (item.form) {
    case Item::Form::None:
      return {};
    case Item::Form::Bool:
      return item.number != 0;
    case Item::Form::Int:
      return static_cast<std::int64_t>(item.number);
    case Item::Form::Float:
      return std::bit_cast<double>(item.number);
    case Item::Form::Pickle: {
      const char* pickle = block ? &block->at<char>(0) : item.bytes.data();
      CycleGuard cycles;
      Value value = from_slots({pickle, item.number}, {}, cycles);
      return std::move(cycles).attach_to(std::move(value));
    }
    case Item::Form::TorchFile:
      break;
  }
  if (block) {
    return view_torch_file({block, block->bytes().data()}, item.number);
  }
  const auto aligned = allocate_storage(item.number);
  std::memcpy(aligned->data, item.bytes.data(), item.number);
  return view_torch_file({aligned->owner, aligned->data}, item.number);
}

Value copy_packed(std::string_view packed) {
  const std::size_t size = packed.size() - 1;
  return unpack({static_cast<Item::Form>(packed.at(size)), size, 0, std::string(packed, 0, size)});
}

Value view_packed(std::string_view packed) {
  if (!packed.ends_with(static_cast<char>(Item::Form::TorchFile))) {
    return copy_packed(packed);
  }
  auto* const data = reinterpret_cast<std::byte*>(const_cast<char*>(packed.data()));
  return view_torch_file({data, [](std::byte* /*borrowed*/) {}}, packed.size() - 1);
}

void copy_out(const Value& value) {
  std::vector<Storage> sources;
  std::vector<Copy> copies;
  for (const auto& storage : storages_in(value)) {
    sources.push_back(std::exchange(*storage, *allocate_storage(storage->size_bytes)));
    copies.push_back({{storage->data, storage->size_bytes}, sources.back().data});
  }
  parallel_copy(copies);
}

}  // namespace waypost::shm
