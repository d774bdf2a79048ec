#include "ops/difference.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "io/progress.hpp"
#include "ops/tree.hpp"
#include "value/describe.hpp"
#include "value/dtype_table.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

// A container is only its entries, but an object also has a class.
bool is_entry(const Node& node) { return node.is_leaf || node.value.kind() == Kind::Object; }

std::string node_text(const std::vector<Node>& nodes, const Node& node) {
  return node.same_as ? "the same as " + nodes[*node.same_as].name : value_text(node.value);
}

class Comparison {
 public:
  Comparison(Input& first, Input& second, Zeros zeros)
      : first_(first),
        second_(second),
        zeros_(zeros),
        ours_(list_nodes(first.root())),
        theirs_(list_nodes(second.root())),
        matches_(match_nodes(ours_, theirs_, is_entry)),
        budget_(first.stored_bytes() + second.stored_bytes()) {}

  Difference run() {
    plan();
    Difference difference;
    std::vector<bool> matched(theirs_.size());
    for (std::size_t i = 0; i < ours_.size(); ++i) {
      if (const auto match = matches_[i]) {
        matched[*match] = true;
        compare(ours_[i], theirs_[*match], difference);
      } else if (is_entry(ours_[i]) && !is_empty_root(ours_[i])) {
        difference.changes.push_back({ours_[i].name, node_text(ours_, ours_[i]), std::nullopt});
      }
    }
    for (std::size_t i = 0; i < theirs_.size(); ++i) {
      if (!matched[i] && is_entry(theirs_[i]) && !is_empty_root(theirs_[i])) {
        difference.changes.push_back(
            {theirs_[i].name, std::nullopt, node_text(theirs_, theirs_[i])});
      }
    }
    first_.check();
    second_.check();
    return difference;
  }

 private:
  bool is_empty_root(const Node& node) const {
    return (&node == ours_.data() || &node == theirs_.data()) && node.value.kind() == Kind::Dict;
  }

  // Refuses too much work before any is done.
  void plan() {
    for (std::size_t i = 0; i < ours_.size(); ++i) {
      const auto match = matches_[i];
      const Tensor* a = ours_[i].tensor();
      const Tensor* b = match ? theirs_[*match].tensor() : nullptr;
      if (a != nullptr && b != nullptr && are_comparable(*a, *b)) {
        reserve(*a, *b, ours_[i].name);
      }
    }
    expect_work(budget_.spent());
  }

  std::optional<Distance>& reserve(const Tensor& a, const Tensor& b, const std::string& key) {
    const auto [known, fresh] = distances_.try_emplace({view_key(a), view_key(b)});
    if (fresh) {
      budget_.spend(pass_bytes(a, b), key);
    }
    return known->second;
  }

  Distance distance(const Tensor& a, const Tensor& b, const std::string& key) {
    std::optional<Distance>& known = reserve(a, b, key);
    if (!known) {
      Distance measured = measure_distance(first_, a, second_, b);
      if (zeros_ == Zeros::Signed && measured.changed == 0) {
        measured.changed = measured.flipped_zeros;
      }
      known = measured;
    }
    return *known;
  }

  void compare(const Node& ours, const Node& theirs, Difference& difference) {
    Change change{ours.name, node_text(ours_, ours), node_text(theirs_, theirs)};
    bool same = change.before == change.after;
    const Tensor* a = ours.tensor();
    const Tensor* b = theirs.tensor();
    if (a != nullptr && b != nullptr) {
      change.elements = a->element_count();
      change.dtype = a->dtype;
      if (are_comparable(*a, *b)) {
        change.distance = distance(*a, *b, ours.name);
      }
      // Packed values are compared as they are stored, without their scales.
      same = same && change.distance && change.distance->changed == 0 &&
             (values_per_item(a->dtype) == 1 || equal(a->quantization, b->quantization, ours.name));
    } else if (same && !ours.same_as) {
      same = equal(ours.value, theirs.value, ours.name);
    }
    if (same) {
      ++difference.same;
    } else {
      difference.changes.push_back(std::move(change));
    }
  }

  // Looks past what a description cuts short, but only one level down.
  bool equal(const Value& a, const Value& b, const std::string& key) {
    if (a.kind() != b.kind() || items_of(a) == nullptr) {
      return equal_items(a, b, key);
    }
    const auto [known, fresh] = sequences_.try_emplace({a.identity(), b.identity()});
    if (fresh) {
      const auto& xs = *items_of(a);
      const auto& ys = *items_of(b);
      known->second =
          std::equal(xs.begin(), xs.end(), ys.begin(), ys.end(),
                     [&](const Value& x, const Value& y) { return equal_items(x, y, key); });
    }
    return known->second;
  }

  bool equal_items(const Value& a, const Value& b, const std::string& key) {
    if (a.kind() != b.kind()) {
      return false;
    }
    switch (a.kind()) {
      case Kind::Int:
        return a.as_int() == b.as_int();
      case Kind::Float:
        return equal_floats(a.as_float(), b.as_float());
      case Kind::BigInt:
        return equal_text(a.as<BigInt>().bytes, b.as<BigInt>().bytes);
      case Kind::String:
        return equal_text(a.as_string(), b.as_string());
      case Kind::Bytes:
        return equal_text(a.as<Bytes>().data, b.as<Bytes>().data);
      case Kind::Tensor:
        return are_comparable(a.as<Tensor>(), b.as<Tensor>()) &&
               distance(a.as<Tensor>(), b.as<Tensor>(), key).changed == 0;
      default:
        return value_text(a) == value_text(b);
    }
  }

  bool equal_floats(double a, double b) const {
    return a == b ? zeros_ == Zeros::Equal || std::signbit(a) == std::signbit(b)
                  : std::isnan(a) && std::isnan(b);
  }

  // A long text may be referred to many times.
  bool equal_text(const std::string& a, const std::string& b) {
    if (a.size() < 1024) {
      return a == b;
    }
    const auto [known, fresh] = sequences_.try_emplace({&a, &b});
    if (fresh) {
      known->second = a == b;
    }
    return known->second;
  }

  Input& first_;
  Input& second_;
  const Zeros zeros_;
  const std::vector<Node> ours_;
  const std::vector<Node> theirs_;
  const std::vector<std::optional<std::size_t>> matches_;
  ExpansionBudget budget_;
  std::map<std::pair<ViewKey, ViewKey>, std::optional<Distance>> distances_;
  std::map<std::pair<const void*, const void*>, bool> sequences_;
};

}  // namespace

Difference compare_files(FileSystem& fs, const Path& before, const Path& after,
                         const std::optional<std::string>& key, Zeros zeros) {
  Input first(fs, before, key);
  Input second(fs, after, key);
  return Comparison(first, second, zeros).run();
}

}  // namespace waypost
