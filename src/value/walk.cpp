#include "value/walk.hpp"

#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "value/limits.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using Visit = std::function<void(Value&, const Value&)>;

void visit_items(std::vector<Value>& items, const Visit& visit) {
  for (std::size_t i = 0; i < items.size(); ++i) {
    visit(items[i], i);
  }
}

void visit_entries(std::vector<Dict::Entry>& entries, const Visit& visit) {
  for (auto& [key, value] : entries) {
    visit(key, {});
    visit(value, key.is_none() ? Value("None") : key);
  }
}

std::string scalar_key_text(const Value& key) {
  switch (key.kind()) {
    case Kind::String:
      return key.as_string();
    case Kind::Int:
      return std::to_string(key.as_int());
    case Kind::Float:
      return compose("{}", key.as_float());
    case Kind::Bool:
      return key.as_bool() ? "True" : "False";
    case Kind::None:
      return "None";
    default:
      return compose("<{}>", kind_name(key.kind()));
  }
}

Value shallow_copy(const Value& node) {
  switch (node.kind()) {
    case Kind::List:
      return node.as<List>();
    case Kind::Tuple:
      return node.as<Tuple>();
    case Kind::Dict:
      return node.as<Dict>();
    case Kind::Object:
      return node.as<Object>();
    case Kind::Tensor:
      return node.as<Tensor>().clone();
    default:
      return node;
  }
}

}  // namespace

std::string key_text(const Value& key) {
  const auto* tuple = key.get_if<Tuple>();
  if (tuple == nullptr) {
    return scalar_key_text(key);
  }
  std::string text;
  for (const Value& item : tuple->items) {
    text += (text.empty() ? "" : ", ") + scalar_key_text(item);
  }
  return "(" + text + ")";
}

std::vector<std::string> key_texts(const Dict& dict) {
  std::vector<std::string> texts;
  texts.reserve(dict.entries.size());
  for (const auto& entry : dict.entries) {
    texts.push_back(key_text(entry.first));
  }
  return texts;
}

void for_each_child(const Value& node, const Visit& visit) {
  if (auto* list = node.get_if<List>()) {
    visit_items(list->items, visit);
  } else if (auto* tuple = node.get_if<Tuple>()) {
    visit_items(tuple->items, visit);
  } else if (auto* dict = node.get_if<Dict>()) {
    visit_entries(dict->entries, visit);
    visit(dict->attributes, {});
  } else if (auto* tensor = node.get_if<Tensor>()) {
    for (Value* child : {&tensor->quantization, &tensor->subclass, &tensor->attributes}) {
      if (!child->is_none()) {
        visit(*child, {});
      }
    }
  } else if (auto* object = node.get_if<Object>()) {
    for (Value* child : {&object->type, &object->args, &object->keywords, &object->state_setter}) {
      visit(*child, {});
    }
    visit_items(object->items, visit);
    visit_entries(object->entries, visit);
    visit(object->state, {});
  }
}

std::string path_text(const KeyPath& path) {
  std::string text;
  for (const Value& key : path) {
    // Shared keys could otherwise make the paths of a small file add up to gigabytes.
    constexpr std::size_t kLongest = 4096;
    if (text.size() > kLongest ||
        (key.kind() == Kind::String && key.as_string().size() > kLongest)) {
      return text.substr(0, kLongest) + "...";
    }
    if (!key.is_none()) {
      text += (text.empty() ? "" : ".") + key_text(key);
    }
  }
  return text.empty() ? "(root)" : text;
}

NestingScope::NestingScope(std::size_t& depth) : depth_(depth) {
  if (depth_ >= kMaxNesting) {
    fail<LimitError>("values are nested more than {} deep, or an object is built from itself",
                     kMaxNesting);
  }
  ++depth_;
}

void walk(const Value& root, const std::function<void(const Value&, const KeyPath&)>& visit) {
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_set<const void*> seen(&arena);
  KeyPath path;
  std::size_t depth = 0;
  const Visit step = [&](Value& node, const Value& key) {
    if (node.kind() < Kind::List || !seen.insert(node.identity()).second) {
      return;
    }
    const NestingScope scope(depth);
    path.push_back(key);
    visit(node, path);
    for_each_child(node, step);
    path.pop_back();
  };
  Value start = root;
  step(start, {});
}

std::vector<std::shared_ptr<Storage>> storages_in(const Value& root) {
  std::vector<std::shared_ptr<Storage>> storages;
  std::unordered_set<const Storage*> seen;
  walk(root, [&](const Value& node, const KeyPath& /*path*/) {
    const auto* tensor = node.get_if<Tensor>();
    if (tensor != nullptr && seen.insert(tensor->storage.get()).second) {
      storages.push_back(tensor->storage);
    }
  });
  return storages;
}

Value deep_copy(const Value& root) {
  std::unordered_map<const void*, Value> copies;
  std::size_t depth = 0;
  const Visit replace = [&](Value& node, const Value& /*key*/) {
    if (node.kind() < Kind::List) {
      return;
    }
    const auto [known, fresh] = copies.try_emplace(node.identity());
    if (fresh) {
      known->second = shallow_copy(node);
    }
    node = known->second;
    if (fresh) {
      const NestingScope scope(depth);
      for_each_child(node, replace);
    }
  };
  Value copy = root;
  replace(copy, {});
  return copy;
}

const std::vector<Value>* items_of(const Value& value) {
  if (const auto* list = value.get_if<List>()) {
    return &list->items;
  }
  const auto* tuple = value.get_if<Tuple>();
  return tuple == nullptr ? nullptr : &tuple->items;
}

}  // namespace waypost
