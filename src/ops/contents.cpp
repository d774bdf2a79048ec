#include "ops/contents.hpp"

#include <algorithm>
#include <map>

#include "io/threads.hpp"
#include "ops/describe.hpp"
#include "value/geometry.hpp"

namespace waypost {
namespace {

constexpr std::size_t kMostUnfolded = 24;  // Siblings.
constexpr std::size_t kHeadLines = 30;
constexpr std::size_t kTailLines = 6;

std::size_t mix(std::size_t hash, std::string_view text) {
  return hash * 1'000'003 + std::hash<std::string_view>()(text);
}

std::string without_numbers(std::string key) {
  std::erase_if(key, [](char c) { return c >= '0' && c <= '9'; });
  return key;
}

void measure_all(Input& input, Contents& contents) {
  Allowance allowance(input.stored_bytes());
  for (std::size_t i = 0; i < contents.nodes.size(); ++i) {
    const Tensor* tensor = contents.nodes[i].tensor();
    if (tensor != nullptr && !contents.facts[i].tied_to) {
      allowance.spend(pass_bytes(*tensor), contents.nodes[i].name);
    }
  }
  expect_work(allowance.spent());
  for (std::size_t i = 0; i < contents.nodes.size(); ++i) {
    if (const Tensor* tensor = contents.nodes[i].tensor()) {
      Facts& facts = contents.facts[i];
      const auto found =
          facts.tied_to ? contents.facts[*facts.tied_to].statistics : measure(input, *tensor);
      facts.statistics = found;
      facts.all_finite = !found || found->nans + found->infinities == 0;
    }
  }
  input.check();
}

void sum_up(Contents& contents) {
  const auto& nodes = contents.nodes;
  for (std::size_t i = nodes.size(); i-- > 0;) {
    Facts& facts = contents.facts[i];
    const Value& value = nodes[i].value;
    facts.form = mix(0, value.kind() == Kind::Tensor ? value_text(value) : type_text(value));
    for (std::size_t child = i + 1; child < nodes[i].end; child = nodes[child].end) {
      const Facts& inner = contents.facts[child];
      facts.tensors += inner.tensors;
      facts.size_bytes += inner.size_bytes;
      facts.all_finite = facts.all_finite && inner.all_finite;
      facts.form = mix(facts.form + inner.form, nodes[child].key);
    }
  }
}

// Such as a module's many empty tables of hooks.
bool is_clutter(const Node& parent, const Node& node) {
  const Kind kind = node.value.kind();
  return parent.value.kind() == Kind::Object && node.key.starts_with('_') &&
         (kind == Kind::None || (kind == Kind::Dict && node.is_leaf && !node.same_as) ||
          node.key == "_non_persistent_buffers_set");
}

std::vector<Line> fold_siblings(const Contents& contents, const std::vector<Line>& siblings) {
  std::vector<Line> distinct;
  std::unordered_map<std::size_t, std::size_t> positions;
  for (const Line& line : siblings) {
    const Node& node = contents.nodes[line.node];
    const Facts& facts = contents.facts[line.node];
    if (facts.all_finite && !facts.tied_to) {
      const auto [first, fresh] =
          positions.try_emplace(mix(facts.form, without_numbers(node.key)), distinct.size());
      if (!fresh) {
        ++distinct[first->second].alike;
        continue;
      }
    }
    distinct.push_back(line);
  }
  if (distinct.size() <= kHeadLines + 2 * kTailLines) {
    return distinct;
  }
  std::vector<Line> shown;
  for (std::size_t i = 0; i < distinct.size(); ++i) {
    const Line& line = distinct[i];
    if (i < kHeadLines || i + kTailLines >= distinct.size() ||
        !contents.facts[line.node].all_finite) {
      shown.push_back(line);
      continue;
    }
    if (shown.back().skipped == 0) {
      shown.push_back({line.node, line.depth});
    }
    shown.back().skipped += 1 + line.alike;
  }
  return shown;
}

void add_lines(const Contents& contents, std::size_t parent, std::size_t depth, bool fold,
               std::vector<Line>& lines) {
  const auto& nodes = contents.nodes;
  std::vector<Line> siblings;
  for (std::size_t child = parent + 1; child < nodes[parent].end; child = nodes[child].end) {
    if (!fold || !is_clutter(nodes[parent], nodes[child])) {
      siblings.push_back({child, depth});
    }
  }
  if (fold && siblings.size() > kMostUnfolded) {
    siblings = fold_siblings(contents, siblings);
  }
  for (const Line& line : siblings) {
    lines.push_back(line);
    if (line.skipped == 0) {
      add_lines(contents, line.node, depth + 1, fold, lines);
    }
  }
}

}  // namespace

Contents read_contents(Input& input, bool statistics) {
  Contents contents{list_nodes(input.root()), {}};
  contents.facts.resize(contents.nodes.size());
  std::map<std::pair<ViewKey, const void*>, std::size_t> first_use;
  for (std::size_t i = 0; i < contents.nodes.size(); ++i) {
    if (const Tensor* tensor = contents.nodes[i].tensor()) {
      Facts& facts = contents.facts[i];
      facts.tensors = 1;
      const auto [first, fresh] =
          first_use.try_emplace({view_key(*tensor), tensor->quantization.identity()}, i);
      if (fresh) {
        facts.size_bytes = std::min(tensor->size_bytes(), span_bytes(*tensor));
      } else {
        facts.tied_to = first->second;
      }
    }
  }
  if (statistics) {
    measure_all(input, contents);
  }
  sum_up(contents);
  return contents;
}

std::vector<Line> outline(const Contents& contents, bool fold) {
  const Node& root = contents.nodes.front();
  std::vector<Line> lines;
  if (root.is_leaf || root.value.kind() == Kind::Object) {
    lines.push_back({0, 0});
  }
  add_lines(contents, 0, lines.size(), fold, lines);
  return lines;
}

}  // namespace waypost
