#include "ops/tree.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "format/pickle/numpy.hpp"
#include "format/pickle/python_values.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

struct Child {
  std::string key;
  Value value;
  bool is_sparse_index = false;
};

using Children = std::vector<Child>;

void add_items(const std::vector<Value>& items, Children& children) {
  for (std::size_t i = 0; i < items.size(); ++i) {
    children.push_back({std::to_string(i), items[i]});
  }
}

void add_entries(const std::vector<Dict::Entry>& entries, Children& children) {
  for (const auto& [key, value] : entries) {
    children.push_back({key_text(key), value});
  }
}

// The arguments are the layout and a tuple of the parts.
bool add_sparse_parts(const Value& value, Children& children) {
  const Object* call = get_call(value, "torch._utils", "_rebuild_sparse_tensor");
  const auto* args = call == nullptr ? nullptr : items_of(call->args);
  const auto* parts = args != nullptr && args->size() == 2 ? items_of(args->back()) : nullptr;
  if (parts == nullptr || parts->size() < 3 || parts->size() > 4) {
    return false;
  }
  using Names = std::vector<const char*>;
  const Names names = (*parts)[2].kind() == Kind::Tensor
                          ? Names{"compressed_indices", "plain_indices", "values", "size"}
                          : Names{"indices", "values", "size", "coalesced"};
  children.push_back({"layout", args->front()});
  for (std::size_t i = 0; i < parts->size(); ++i) {
    children.push_back({names[i], (*parts)[i], std::string_view(names[i]).ends_with("indices")});
  }
  return true;
}

// The order of a set differs from one process to the next.
Value sorted(List members) {
  const auto rank = [](const Value& member) {
    const Kind kind = member.kind();
    return std::tuple(
        kind, kind == Kind::Int ? member.as_int() : 0,
        kind == Kind::String ? std::string_view(member.as_string()).substr(0, 256) : "");
  };
  std::stable_sort(members.items.begin(), members.items.end(),
                   [&](const Value& a, const Value& b) { return rank(a) < rank(b); });
  return members;
}

void add_object_parts(const Object& object, Children& children) {
  if (const auto* args = items_of(object.args); args != nullptr && !args->empty()) {
    const bool set = is_global(object.type, "builtins", "set") ||
                     is_global(object.type, "builtins", "frozenset");
    const Value& shown = args->size() == 1 ? args->front() : object.args;
    children.push_back(
        {"args", set && shown.kind() == Kind::List ? sorted(shown.as<List>()) : shown});
  }
  if (!object.keywords.is_none()) {
    children.push_back({"keywords", object.keywords});
  }
  add_items(object.items, children);
  add_entries(object.entries, children);
  if (const auto* state = object.state.get_if<Dict>()) {
    for (const auto& [key, value] : state->entries) {
      std::string text = key_text(key);
      if ((text == "_parameters" || text == "_buffers" || text == "_modules") &&
          value.kind() == Kind::Dict) {
        add_entries(value.as<Dict>().entries, children);
      } else {
        children.push_back({std::move(text), value});
      }
    }
  } else if (!object.state.is_none()) {
    children.push_back({"state", object.state});
  }
}

Children children_of(const Value& value) {
  Children children;
  if (const auto* items = items_of(value)) {
    add_items(*items, children);
  } else if (const auto* dict = value.get_if<Dict>()) {
    add_entries(dict->entries, children);
  } else if (value.kind() == Kind::Object && !add_sparse_parts(value, children)) {
    add_object_parts(value.as<Object>(), children);
  }
  return children;
}

bool may_have_children(const Value& value) {
  if (const auto* items = items_of(value)) {
    return std::any_of(items->begin(), items->end(),
                       [](const Value& item) { return item.kind() >= Kind::List; });
  }
  return value.kind() == Kind::Dict || value.kind() == Kind::Object;
}

class Lister {
 public:
  Lister(std::size_t most_nodes, bool repeat) : most_nodes_(most_nodes), repeat_(repeat) {}

  std::vector<Node> list(const Value& root) && {
    add({"", root}, std::string(kRootName));
    return std::move(nodes_);
  }

 private:
  struct Seen {
    std::size_t position;
    bool open = false;
  };

  void add(Child child, std::string name) {
    const std::size_t position = nodes_.size();
    name_bytes_ += name.size();
    if (position >= most_nodes_ || name_bytes_ > (32U << 20U) + 256 * position) {
      throw LimitError("the keys, once spelled out, are far larger than the file");
    }
    const Value value = numpy_number(child.value).value_or(child.value);
    nodes_.push_back({std::move(child.key), std::move(name), value, position + 1});
    nodes_.back().is_sparse_index = child.is_sparse_index;
    if (value.kind() < Kind::List) {
      return;
    }
    const auto [found, fresh] = seen_.try_emplace(value.identity(), Seen{position});
    Seen& seen = found->second;
    if (fresh ? !may_have_children(value) : nodes_[seen.position].is_leaf) {
      return;
    }
    if (!fresh && (seen.open || !repeat_)) {
      nodes_.back().same_as = seen.position;
      return;
    }
    const NestingScope scope(depth_);
    const std::string prefix = position == 0 ? "" : nodes_.back().name + ".";
    seen.open = true;
    for (Child& inner : children_of(value)) {
      nodes_[position].is_leaf = false;
      std::string inner_name = prefix + inner.key;
      add(std::move(inner), std::move(inner_name));
    }
    seen.open = false;
    nodes_[position].end = nodes_.size();
  }

  std::size_t most_nodes_;
  bool repeat_;
  std::vector<Node> nodes_;
  std::unordered_map<const void*, Seen> seen_;
  std::size_t name_bytes_ = 0;
  std::size_t depth_ = 0;
};

bool goes_on_from(std::string_view text, std::string_view start) {
  return text.size() > start.size() && text.starts_with(start) && text[start.size()] == '.';
}

// Keys may hold dots themselves, so a path can be read in several ways.
struct Search {
  std::optional<Value> find(const Value& value, std::string_view rest) {
    if (!tried.emplace(value.identity(), rest.size()).second) {
      return std::nullopt;
    }
    const NestingScope scope(depth);
    const Children children = children_of(value);
    if (!children.empty() && rest.size() < nearest_rest) {
      nearest_rest = rest.size();
      nearest = value;
    }
    Dict under;
    for (const Child& child : children) {
      if (child.key == rest) {
        return child.value;
      }
      if (goes_on_from(child.key, rest)) {
        under.entries.emplace_back(child.key.substr(rest.size() + 1), child.value);
      }
    }
    for (const Child& child : children) {
      if (goes_on_from(rest, child.key)) {
        if (auto found = find(child.value, rest.substr(child.key.size() + 1))) {
          return found;
        }
      }
    }
    return under.entries.empty() ? std::nullopt : std::optional<Value>(std::move(under));
  }

  std::set<std::pair<const void*, std::size_t>> tried;
  std::size_t depth = 0;
  Value nearest;
  std::size_t nearest_rest = std::string_view::npos;
};

}  // namespace

std::vector<Node> list_nodes(const Value& root) {
  std::size_t most_nodes = 100'000;
  walk(root, [&](const Value& node, const KeyPath& /*path*/) {
    if (may_have_children(node)) {
      for_each_child(node, [&](const Value& /*child*/, const Value& /*key*/) { most_nodes += 2; });
    }
  });
  try {
    return Lister(most_nodes, true).list(root);
  } catch (const LimitError&) {
    return Lister(most_nodes, false).list(root);
  }
}

std::vector<std::optional<std::size_t>> match_nodes(const std::vector<Node>& ours,
                                                    const std::vector<Node>& theirs,
                                                    bool (*passes)(const Node&)) {
  // Keys such as 1 and "1" have one name. Those are paired in order.
  std::unordered_map<std::string_view, std::vector<std::size_t>> waiting;
  for (std::size_t i = theirs.size(); i-- > 0;) {
    if (passes(theirs[i])) {
      waiting[theirs[i].name].push_back(i);
    }
  }
  std::vector<std::optional<std::size_t>> matches(ours.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const auto found = waiting.find(ours[i].name);
    if (passes(ours[i]) && found != waiting.end() && !found->second.empty()) {
      matches[i] = found->second.back();
      found->second.pop_back();
    }
  }
  return matches;
}

bool has_subtree(const Value& root, std::string_view key) {
  return Search().find(root, key).has_value();
}

Value subtree(const Value& root, std::string_view key, const std::string& file) {
  Search search;
  if (auto found = search.find(root, key)) {
    return *found;
  }
  std::vector<std::string> keys;
  for (Child& child : children_of(search.nearest)) {
    keys.push_back(std::move(child.key));
  }
  const std::string where = search.nearest_rest < key.size()
                                ? quote(key.substr(0, key.size() - search.nearest_rest - 1))
                                : "it";
  fail<MismatchError>("{} has no entry {}; {} has {}", file, quote(key), where, quote_some(keys));
}

}  // namespace waypost
