// The output of `--json`.
#pragma once

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <optional>

#include "waypost/checkpoint.hpp"

namespace waypost::cli {

using Json = nlohmann::ordered_json;

// Pure ASCII, so that it is safe on a terminal too. Bytes that are not UTF-8 become U+FFFD.
inline void print_json(const Json& json) {
  std::puts(json.dump(2, ' ', true, Json::error_handler_t::replace).c_str());
}

// JSON has no NaN or infinity, so those are the strings "nan", "inf" and "-inf".
inline Json number_json(double number) {
  return std::isfinite(number) ? Json(number)
                               : Json(std::isnan(number) ? "nan"
                                      : number > 0       ? "inf"
                                                         : "-inf");
}

inline Json metrics_json(const Metrics& metrics) {
  Json json = Json::object();
  for (const auto& [name, value] : metrics) {
    json[name] = number_json(value);
  }
  return json;
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace waypost::cli
