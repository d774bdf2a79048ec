// Turns a plain Python value into a Value with no pickle in between, in a fraction of the time.
//
// A plain value is made of dicts, OrderedDicts, lists, tuples, scalars, strings and ordinary torch
// tensors, as most state dicts are. The result equals what `_codec/encode.py` gets by pickling.
#pragma once

#include <functional>
#include <optional>

#include "common.hpp"

namespace waypost::bindings {

// Returns nothing unless it is None, a bool, a float, or an int that fits in 64 bits.
std::optional<Value> to_scalar(nb::handle value);

Tensor::Shape to_shape(nb::handle sizes);

// What Python knows of torch. Both dicts are empty if torch has not been imported.
struct TorchTypes {
  nb::dict roles;     // By the exact class of a tensor.
  nb::dict codes;     // By dtype, for those that are never quantized or conjugated.
  nb::object layout;  // The strided one.
};

// Returns nothing unless the whole value is plain. Appends to `owners` whatever keeps the tensors'
// memory alive. A tensor that is not simply in host memory goes to `describe`, which may refuse.
std::optional<Value> from_plain(nb::handle value, const TorchTypes& torch, nb::list& owners,
                                const std::function<std::optional<Tensor>(nb::handle)>& describe);

}  // namespace waypost::bindings
