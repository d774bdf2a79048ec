// Parses a pickle into a Value. Imports nothing and runs nothing.
#pragma once

#include <optional>
#include <string_view>

#include "value/cycle_guard.hpp"
#include "waypost/value.hpp"

namespace waypost {

// A dialect gives meaning to what lies outside the pickle format: persistent ids and known calls.
class PickleDialect {
 public:
  virtual ~PickleDialect() = default;

  virtual Value persistent(const Value& id) = 0;
  // Returns the value that a call stands for, or nothing to keep the call as an inert Object.
  virtual std::optional<Value> fold(const Object& call) = 0;
};

struct ParsedPickle {
  Value root;
  std::size_t size_bytes;  // Up to and including STOP.
};

// Reads protocols 1 to 5 in linear time and memory. `cycles` is told of any cycle, even on failure.
// Throws DamagedError or LimitError.
ParsedPickle parse_pickle(std::string_view bytes, PickleDialect& dialect, CycleGuard& cycles);

}  // namespace waypost
