// Stored values in the output of `--json`.
#pragma once

#include "json_output.hpp"
#include "value/describe.hpp"
#include "value/walk.hpp"

namespace waypost::cli {

// A long string, and what is no scalar, is described.
inline Json leaf_json(const Value& value) {
  return value.is_none()               ? Json()
         : value.kind() == Kind::Bool  ? Json(value.as_bool())
         : value.kind() == Kind::Int   ? Json(value.as_int())
         : value.kind() == Kind::Float ? number_json(value.as_float())
         : value.kind() == Kind::String && value.as_string().size() <= 1000
             ? Json(value.as_string())
             : Json(value_text(value));
}

// `value` is plain data, such as a config.
inline Json plain_json(const Value& value) {
  if (const auto* list = value.get_if<List>()) {
    Json items = Json::array();
    for (const Value& item : list->items) {
      items.push_back(plain_json(item));
    }
    return items;
  }
  if (const auto* dict = value.get_if<Dict>()) {
    Json entries = Json::object();
    for (const auto& [key, item] : dict->entries) {
      entries[key_text(key)] = plain_json(item);
    }
    return entries;
  }
  return value.kind() == Kind::String ? Json(value.as_string()) : leaf_json(value);
}

}  // namespace waypost::cli
