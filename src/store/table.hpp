// The contents of a store, and the commands that change them. Every handle keeps its own table, and
// all agree because they apply the same commands in the same order.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/item.hpp"

namespace waypost::shm {

// The commands of one write take effect together.
class Commands {
 public:
  // Sets the value if `item` is not null, appends `points`, and raises the version.
  void put(std::string_view key, const Item* item, std::string_view points = {},
           std::uint64_t least_version = 0);
  void add(std::string_view key, const Item& delta);
  // The commands after this one are refused, unless the key has that version.
  void require(std::string_view key, std::uint64_t version);
  void erase(std::string_view key);
  void clear();
  void raise_floor(std::uint64_t version);

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// What the writer of some commands needs to know of their outcome.
struct Effects {
  struct Retired {
    std::string key;
    std::uint64_t block;
    bool replaced;  // By another block.
  };
  enum class Refusal : std::uint8_t { None, Absent, NotNumber, Overflow, Stale };

  std::vector<Retired> retired;
  Refusal refusal = Refusal::None;
  Item sum;
  std::uint64_t erased_bytes = 0;  // Of series, which lie in the log itself.
};

class Table {
 public:
  struct Row {
    std::optional<Item> item;
    std::string points;  // Two items each: the time and the value.
    std::uint64_t version = 0;
    std::uint64_t order = 0;
  };
  using Rows = std::unordered_map<std::string, Row>;

  Effects apply(std::string_view commands);
  // The snapshot rebuilds this table when it is applied to an empty one.
  Commands snapshot() const;

  const Row* find(const std::string& key) const;
  // The rows are in the order in which their keys first came.
  std::vector<const Rows::value_type*> rows() const;

 private:
  Row& revise(const std::string& key, std::uint64_t least_version);
  void put(Cursor& from, Effects& effects);
  void add(Cursor& from, Effects& effects);
  Rows::iterator erase(Rows::iterator row, Effects& effects);

  Rows rows_;
  std::uint64_t next_order_ = 0;
  // New keys start above every erased one, so a key that comes back never repeats a version.
  std::uint64_t floor_ = 0;
};

}  // namespace waypost::shm
