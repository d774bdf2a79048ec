// How `ls` and `verify` report the files in a folder that are in another program's format.
#pragma once

#include <map>

#include "foreign/describing.hpp"
#include "json_output.hpp"
#include "terminal.hpp"

namespace waypost::cli {

// Files of one kind share a line, since a folder may hold thousands.
inline void print_foreign(std::span<const ForeignItem> items) {
  std::map<std::string_view, std::vector<std::string>> names_by_kind;
  for (const ForeignItem& item : items) {
    names_by_kind[item.description].push_back(item.name);
  }
  for (const auto& [description, names] : names_by_kind) {
    print_line(compose("{}  {}: {} {}", paint("foreign", Colour::Yellow), quote_some(names),
                       names.size() == 1 ? "this is" : "each is", printable(description)));
  }
}

// `name_key` is the key for each item's name.
inline Json foreign_json(std::span<const ForeignItem> items, const char* name_key) {
  Json json = Json::array();
  for (const ForeignItem& item : items) {
    json.push_back({{name_key, item.name}, {"description", item.description}});
  }
  return json;
}

}  // namespace waypost::cli
