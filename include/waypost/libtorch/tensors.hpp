// LibTorch tensors to and from Values.
#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <string>

#include "waypost/value.hpp"

namespace waypost::libtorch {

// Shares the memory of a CPU tensor, and keeps it alive. Any other is copied to the host, and
// remembers its device for Python. Throws UsageError unless it is dense and holds plain values.
inline Value to_value(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta()) {
    throw UsageError("an undefined or meta tensor has no values to save; initialize it first");
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    throw UsageError(
        "a sparse, nested or quantized LibTorch tensor cannot be saved; convert it to a plain "
        "one, as with to_dense() or dequantize()");
  }
  const std::string type(c10::getDtypeNames(tensor.scalar_type()).first);
  const auto dtype = dtype_from_name(type);
  if (!dtype) {
    throw UsageError("a tensor of " + type + " cannot be saved; convert it to another dtype");
  }
  const at::Tensor host = tensor.detach().cpu();
  Tensor view;
  view.dtype = *dtype;
  view.shape = host.sizes().vec();
  view.strides = host.strides().vec();
  view.offset = host.storage_offset();
  view.conjugated = host.is_conj();
  view.negated = host.is_neg();
  const c10::Storage& memory = host.storage();
  view.storage = std::make_shared<Storage>(
      Storage{static_cast<std::byte*>(const_cast<void*>(memory.data())), memory.nbytes(),
              tensor.device().str(), std::make_shared<c10::Storage>(memory)});
  return view;
}

// A CPU tensor that shares the memory of `value`, and keeps it alive. Throws MismatchError unless
// `value` is a dense tensor of plain values.
inline at::Tensor to_tensor(const Value& value) {
  const auto& tensor = value.as<Tensor>();
  const std::string type(dtype_name(tensor.dtype));
  const auto& known = c10::getStringToDtypeMap();
  const auto found = known.find(type);
  if (found == known.end() || c10::isQIntType(found->second)) {
    throw MismatchError("a tensor of " + type +
                        " cannot pass to LibTorch; save it in another dtype");
  }
  const at::TensorOptions options(found->second);
  if (tensor.element_count() == 0) {
    return at::empty(tensor.shape, options);
  }
  if (tensor.data() == nullptr) {
    throw MismatchError("the tensor has a shape but no values; initialize it before saving it");
  }
  const at::Tensor view = at::from_blob(
      tensor.data(), tensor.shape, tensor.strides, [owner = tensor.storage](void*) {}, options);
  const at::Tensor with_sign = tensor.negated ? at::_neg_view(view) : view;
  return tensor.conjugated ? with_sign.conj() : with_sign;
}

}  // namespace waypost::libtorch
