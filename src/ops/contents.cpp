#include "ops/contents.hpp"

#include <algorithm>
#include <map>

#include "io/progress.hpp"
#include "value/describe.hpp"
#include "value/geometry.hpp"

namespace waypost {
namespace {

void measure_all(Input& input, Contents& contents) {
  ExpansionBudget budget(input.stored_bytes());
  for (std::size_t i = 0; i < contents.nodes.size(); ++i) {
    const Tensor* tensor = contents.nodes[i].tensor();
    if (tensor != nullptr && !contents.facts[i].tied_to) {
      budget.spend(pass_bytes(*tensor), contents.nodes[i].name);
    }
  }
  expect_work(budget.spent());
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
    facts.form = mix_hash(0, value.kind() == Kind::Tensor ? value_text(value) : type_text(value));
    for (std::size_t child = i + 1; child < nodes[i].end; child = nodes[child].end) {
      const Facts& inner = contents.facts[child];
      facts.tensors += inner.tensors;
      facts.size_bytes += inner.size_bytes;
      facts.all_finite = facts.all_finite && inner.all_finite;
      facts.form = mix_hash(facts.form + inner.form, nodes[child].key);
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

}  // namespace waypost
