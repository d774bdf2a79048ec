#include "format/pickle/ownership.hpp"

#include "format/pickle/python_values.hpp"
#include "value/walk.hpp"

namespace waypost {

std::unordered_set<const void*> owned_by_objects(
    const Value& root, const std::function<bool(const Value&)>& is_marker) {
  std::vector<Value> unvisited;
  walk(root, [&](const Value& node, const KeyPath& /*path*/) {
    if (const auto* tensor = node.get_if<Tensor>(); tensor && !tensor->attributes.is_none()) {
      unvisited.push_back(tensor->attributes);
    } else if (node.kind() == Kind::Object && get_call(node, "builtins", "set") == nullptr &&
               get_call(node, "collections", "Counter") == nullptr &&
               !(is_marker && is_marker(node))) {
      unvisited.push_back(node);
    }
  });
  // A second walk could pass the limit on nesting, by following a cycle from another start.
  std::unordered_set<const void*> owned;
  const std::function<void(Value&, const Value&)> add = [&](Value& child, const Value& /*key*/) {
    if (child.kind() >= Kind::List) {
      unvisited.push_back(child);
    }
  };
  while (!unvisited.empty()) {
    const Value node = std::move(unvisited.back());
    unvisited.pop_back();
    if (owned.insert(node.identity()).second) {
      for_each_child(node, add);
    }
  }
  return owned;
}

}  // namespace waypost
