// An item is a stored value as the log holds it: a scalar, a few bytes, or the id of a block.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "format/little_endian.hpp"

namespace waypost::shm {

struct Item {
  enum class Form : std::uint8_t { None, Bool, Int, Float, Pickle, TorchFile };

  Form form = Form::None;
  std::uint64_t number = 0;  // A scalar's bits, or else the size in bytes.
  std::uint64_t block = 0;   // Where the bytes are, or 0 if they are here.
  std::string bytes{};

  bool is_scalar() const { return form < Form::Pickle; }
};

inline void put_item(std::string& out, const Item& item) {
  put<Item::Form>(out, item.form);
  put<std::uint64_t>(out, item.number);
  if (!item.is_scalar()) {
    put<std::uint64_t>(out, item.block);
    out += item.bytes;
  }
}

inline Item take_item(Cursor& from) {
  Item item{from.get<Item::Form>(), from.get<std::uint64_t>()};
  if (!item.is_scalar()) {
    item.block = from.get<std::uint64_t>();
    item.bytes = from.take(item.block == 0 ? item.number : 0);
  }
  return item;
}

}  // namespace waypost::shm
