// What the tracked kinds share in checking a checkpoint. Not part of the API.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "waypost/libtorch/tensors.hpp"

namespace waypost::libtorch::detail {

// Names come from files, and messages go to terminals.
inline std::string in_quotes(const std::string& name) {
  constexpr std::size_t kLongest = 200;
  std::string shown = name.substr(0, kLongest);
  std::ranges::replace_if(
      shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + shown + (name.size() > kLongest ? "...'" : "'");
}

inline std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t kMost = 5;
  std::string text = names.empty() ? "nothing" : "";
  for (std::size_t i = 0; i < std::min(names.size(), kMost); ++i) {
    text += (i == 0 ? "" : ", ") + in_quotes(names[i]);
  }
  return names.size() > kMost ? c10::str(text, " and ", names.size() - kMost, " more") : text;
}

// Calls `read`, and puts `subject` before the message of its MismatchError.
template <class Read>
auto about(const std::string& subject, const Read& read) {
  try {
    return read();
  } catch (const MismatchError& error) {
    throw MismatchError(subject + ": " + error.what());
  }
}

// `saved`, if it can be copied into `live`.
inline at::Tensor fitting(const std::string& key, const Value& saved, const at::Tensor& live) {
  at::Tensor tensor = about(in_quotes(key), [&] { return to_tensor(saved); });
  if (tensor.sizes() != live.sizes()) {
    throw MismatchError(c10::str(in_quotes(key), " has shape ", tensor.sizes(), " in the file and ",
                                 live.sizes(), " here"));
  }
  return tensor;
}

// A `check` callback for Run::track, which adds the name and the remedy to what `check` throws.
// `to_skip` says what a resume must leave out to do without this object.
inline std::function<void(const Value&)> named_check(const std::string& name,
                                                     std::function<void(const Value&)> check,
                                                     const char* to_skip = "it") {
  return [name, to_skip, check = std::move(check)](const Value& saved) {
    try {
      check(saved);
    } catch (const MismatchError& error) {
      throw MismatchError(c10::str("cannot restore ", in_quotes(name), ": ", error.what(),
                                   ". Build it as it was saved, or name ", to_skip,
                                   " in `skip`. Nothing was changed"));
    }
  };
}

}  // namespace waypost::libtorch::detail
