#include "format/safetensors/layout.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "io/crc32.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {

std::vector<std::size_t> order_by_name(const std::vector<SafetensorsEntry>& entries) {
  std::vector<std::size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](std::size_t a, std::size_t b) { return entries[a].name < entries[b].name; });
  return order;
}

const std::string* repeated_name(const std::vector<SafetensorsEntry>& entries,
                                 const std::vector<std::size_t>& by_name) {
  const auto twin = std::adjacent_find(
      by_name.begin(), by_name.end(),
      [&](std::size_t a, std::size_t b) { return entries[a].name == entries[b].name; });
  return twin == by_name.end() ? nullptr : &entries[*twin].name;
}

std::string safetensors_digest(const std::vector<SafetensorsEntry>& entries,
                               std::initializer_list<std::string_view> metadata) {
  std::string facts = compose("{}\n", fmt::join(metadata, "\n"));
  for (const std::size_t i : order_by_name(entries)) {
    facts += compose("{} {} {}\n", entries[i].name, dtype_name(entries[i].dtype),
                     fmt::join(entries[i].shape, ","));
  }
  return crc_text(crc32(bytes_of(facts)));
}

}  // namespace waypost
