#include "store/pull.hpp"

#include <fmt/ranges.h>

#include "io/parallel_copy.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost::shm {
namespace {

using TensorsByPath = std::map<std::string, Tensor>;

// Unlike `walk`, this gives a tied tensor under each of its names.
void find_tensors(const Value& node, KeyPath& path, std::size_t& depth, TensorsByPath& found) {
  if (const auto* tensor = node.get_if<Tensor>()) {
    found.emplace(path_text(path), *tensor);
    return;
  }
  const NestingScope scope(depth);
  for_each_child(node, [&](Value& child, const Value& key) {
    path.push_back(key);
    find_tensors(child, path, depth, found);
    path.pop_back();
  });
}

TensorsByPath tensors_by_path(const Value& root) {
  TensorsByPath found;
  KeyPath path;
  std::size_t depth = 0;
  find_tensors(root, path, depth, found);
  return found;
}

std::string type_and_shape(const Tensor& tensor) {
  return compose("{} ({})", dtype_name(tensor.dtype), fmt::join(tensor.shape, ", "));
}

void copy_tensors(const std::string& key, TensorsByPath sources, const TensorsByPath& targets) {
  const auto refuse = [&](const std::string& path, const std::string& problem) {
    fail<MismatchError>("cannot pull {}: {} {}. Nothing was changed", quote(key), quote(path),
                        problem);
  };
  for (const auto& [path, source] : sources) {
    if (!targets.contains(path)) {
      refuse(path, "is in the store and not here");
    }
  }
  std::map<std::pair<std::byte*, std::uint64_t>, const std::byte*> once;  // For tied targets.
  for (const auto& [path, target] : targets) {
    const auto found = sources.find(path);
    if (found == sources.end()) {
      refuse(path, "is here and not in the store");
    }
    Tensor& source = found->second;
    if (source.dtype != target.dtype || source.shape != target.shape) {
      refuse(path, compose("is {} in the store and {} here", type_and_shape(source),
                           type_and_shape(target)));
    }
    if (target.element_count() == 0) {
      continue;
    }
    if (geometry_problem(target) || target.storage->data == nullptr || !target.is_contiguous()) {
      refuse(path, "must be contiguous and in host memory");
    }
    source = source.is_contiguous() ? source : source.clone();
    once.emplace(std::pair(target.data(), target.size_bytes()), source.data());
  }
  std::vector<Copy> copies;
  copies.reserve(once.size());
  for (const auto& [place, from] : once) {
    copies.push_back({{place.first, place.second}, from});
  }
  parallel_copy(copies);
}

}  // namespace

bool Puller::pull(Store& store, const std::string& key, const Value& into) {
  const TensorsByPath targets = tensors_by_path(into);
  if (targets.empty()) {
    fail<UsageError>("cannot pull {} into a value without tensors; use get", quote(key));
  }
  const std::weak_ptr<Storage> model = targets.begin()->second.storage;
  const std::uint64_t newest = store.version(key);
  if (const std::lock_guard held(mutex_); pulled_[key][model] == newest) {
    return false;
  }
  const std::vector<Store::Field> fields = store.read_one(key, Store::Parts::Values);
  if (fields.empty()) {
    return false;
  }
  copy_tensors(key, tensors_by_path(*fields.front().value), targets);
  const std::lock_guard held(mutex_);
  Versions& versions = pulled_[key];
  std::erase_if(versions, [](const auto& entry) { return entry.first.expired(); });
  versions[model] = fields.front().version;
  return true;
}

}  // namespace waypost::shm
