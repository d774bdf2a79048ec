// Turning values into the bytes that a store holds, and back.
#pragma once

#include <span>

#include "io/plan.hpp"
#include "store/item.hpp"
#include "store/mapping.hpp"

namespace waypost::shm {

// A payload is a value that is about to be stored. It refers to the memory of the value's tensors.
class Payload {
 public:
  explicit Payload(const Value& value);

  std::uint64_t size_bytes() const { return item_.is_scalar() ? 0 : item_.number; }

  // `feeder` may be null if every tensor is in host memory.
  Item to_inline_item(Feeder* feeder) &&;
  Item to_block_item(std::uint64_t block, std::span<std::byte> memory, Feeder* feeder) &&;

  // The packed form travels between machines: the item's bytes, and then one byte for its form.
  // A scalar has none. `memory` is `size_bytes() + 1` long.
  void pack_into(std::span<std::byte> memory, Feeder* feeder) &&;

 private:
  Item item_;
  Plan plan_;
};

// `block` holds the item's bytes, if it has one. The tensors are on the CPU, and are views of it.
Value unpack(const Item& item, const std::shared_ptr<Mapping>& block = {});

// These take the packed form. The tensors of `view_packed` borrow its bytes, and must only be read.
Value copy_packed(std::string_view packed);
Value view_packed(std::string_view packed);

// Moves each tensor of an unpacked value to memory of its own.
void copy_out(const Value& value);

}  // namespace waypost::shm
