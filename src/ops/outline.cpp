#include "ops/outline.hpp"

#include <unordered_map>

namespace waypost {
namespace {

constexpr std::size_t kMostUnfolded = 24;  // Siblings.
constexpr std::size_t kHeadLines = 30;
constexpr std::size_t kTailLines = 6;

std::string without_numbers(std::string key) {
  std::erase_if(key, [](char c) { return c >= '0' && c <= '9'; });
  return key;
}

// Clutter is private state that says nothing, such as a module's many empty tables of hooks.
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
          positions.try_emplace(mix_hash(facts.form, without_numbers(node.key)), distinct.size());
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
