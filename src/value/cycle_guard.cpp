#include "value/cycle_guard.hpp"

#include <unordered_map>

#include "value/walk.hpp"

namespace waypost {

CycleGuard::~CycleGuard() {
  struct Node {
    Value value;
    long inner_references = 1;  // `value` is one.
    bool live = false;
  };
  std::unordered_map<const void*, Node> nodes;
  std::vector<Node*> queue;
  const auto reach = [&](const Value& value) -> Node& {
    const auto [found, fresh] = nodes.try_emplace(value.identity(), Node{value});
    if (fresh) {
      queue.push_back(&found->second);
    }
    return found->second;
  };
  const auto drain = [&](const auto& on_child) {
    while (!queue.empty()) {
      const Node* node = queue.back();
      queue.pop_back();
      for_each_child(node->value, [&](const Value& child, const Value& /*key*/) {
        if (child.kind() >= Kind::List) {
          on_child(child);
        }
      });
    }
  };
  const auto mark_live = [&](const Value& value) {
    Node& node = nodes.find(value.identity())->second;
    if (!std::exchange(node.live, true)) {
      queue.push_back(&node);
    }
  };

  for (const Value& value : watched_) {
    reach(value);
  }
  watched_.clear();
  drain([&](const Value& child) { ++reach(child).inner_references; });
  for (const auto& [identity, node] : nodes) {
    if (node.value.node_.use_count() != node.inner_references) {
      mark_live(node.value);
    }
  }
  drain(mark_live);
  for (const auto& [identity, node] : nodes) {
    if (!node.live) {
      for_each_child(node.value, [](Value& child, const Value& /*key*/) { child = Value(); });
    }
  }
}

Value CycleGuard::attach_to(Value root) && {
  if (watched_.empty() || !root.node_) {
    return root;
  }
  struct Holder {
    CycleGuard guard;
    Value root;  // Destroyed first, so that the guard sees no reference from outside.
  };
  const auto holder = std::make_shared<Holder>(Holder{std::move(*this), root});
  root.node_ = std::shared_ptr<void>(holder, root.node_.get());
  return root;
}

}  // namespace waypost
