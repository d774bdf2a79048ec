// A checkpoint as people name its parts: a tree of dotted keys.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "waypost/value.hpp"

namespace waypost {

inline constexpr std::string_view kRootName = "(root)";

struct Node {
  std::string key;   // In its parent.
  std::string name;  // The dotted path, or kRootName.
  Value value;
  std::size_t end = 0;                   // The position after its last descendant.
  std::optional<std::size_t> same_as{};  // An earlier node that it refers back to.
  bool is_leaf = true;                   // A list of plain values is one leaf.
  bool is_sparse_index = false;

  const Tensor* tensor() const { return value.get_if<Tensor>(); }
};

// Lists the root and all under it, parents first. A module's tensors get its state dict's names.
// A shared container is listed under each of its names, unless that is a cycle or would make the
// list grow out of proportion to the file. Throws LimitError.
std::vector<Node> list_nodes(const Value& root);

// Finds for each of `ours` the node of that name in `theirs`. Only nodes that pass are matched.
std::vector<std::optional<std::size_t>> match_nodes(const std::vector<Node>& ours,
                                                    const std::vector<Node>& theirs,
                                                    bool (*passes)(const Node&));

// Returns the value at a dotted path. In a flat dict, "model" instead gives a Dict of the entries
// whose keys start with "model.", without that prefix. Throws MismatchError, which names `file`.
Value subtree(const Value& root, std::string_view key, const std::string& file);
bool has_subtree(const Value& root, std::string_view key);

}  // namespace waypost
