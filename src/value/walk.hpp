// Visits the nodes of a value, and names where they are. A node is any Value in the tree.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "waypost/value.hpp"

namespace waypost {

// Names a kind for a message, as in "a tensor".
std::string_view kind_name(Kind kind);

// These spell dict keys as they appear in a path.
std::string key_text(const Value& key);
std::vector<std::string> key_texts(const Dict& dict);

// Returns the items of a List or Tuple, and null for any other value.
const std::vector<Value>* items_of(const Value& value);

// Calls `visit(child, key)` for each reference that a node holds. `key` is None for the children
// that have no name of their own.
void for_each_child(const Value& node, const std::function<void(Value&, const Value&)>& visit);

// The keys and indexes that lead from the root to a node.
using KeyPath = std::vector<Value>;

// Joins the keys with dots, as in "optimizer.state.0.exp_avg".
std::string path_text(const KeyPath& path);

// Visits each container, tensor, global and object once, parents first, at its first path.
// Throws LimitError on deep nesting.
void walk(const Value& root, const std::function<void(const Value&, const KeyPath&)>& visit);

// Lists the storages of the tensors under `root`, each once.
std::vector<std::shared_ptr<Storage>> storages_in(const Value& root);

// Counts levels of recursion, and throws LimitError past kMaxNesting.
class NestingScope {
 public:
  explicit NestingScope(std::size_t& depth);
  NestingScope(const NestingScope&) = delete;
  NestingScope& operator=(const NestingScope&) = delete;
  ~NestingScope() { --depth_; }

 private:
  std::size_t& depth_;
};

// The copy shares no container and no tensor memory with `root`.
Value deep_copy(const Value& root);

}  // namespace waypost
