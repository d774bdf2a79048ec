#include "ops/averaging.hpp"

#include <algorithm>
#include <unordered_set>

#include "catalog/entry.hpp"
#include "foreign/opening.hpp"
#include "ops/listing.hpp"
#include "ops/measures.hpp"
#include "value/describe.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"
#include "value/numbers.hpp"
#include "value/walk.hpp"
#include "waypost/files.hpp"

namespace waypost {
namespace {

using Inputs = std::vector<std::unique_ptr<Input>>;

Inputs open_all(FileSystem& fs, std::span<const Path> paths,
                const std::optional<std::string>& key) {
  if (paths.empty()) {
    throw UsageError("there is nothing to average; name at least one checkpoint");
  }
  Inputs inputs;
  for (const Path& path : paths) {
    inputs.push_back(std::make_unique<Input>(fs, path, key));
  }
  return inputs;
}

std::size_t find_newest(FileSystem& fs, std::span<const Path> paths, const Inputs& inputs) {
  std::size_t newest = 0;
  Record latest;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Index& index = inputs[i]->reader().index();
    // The file that was opened has the last word, since a link to it may have moved.
    auto record = index.format == Format::TorchZip ? embedded_record(*index.blobs.front().source)
                                                   : std::nullopt;
    record = record ? record : checkpoint_record(fs, paths[i]);
    if (!record || (i > 0 && record->run_id != latest.run_id)) {
      return inputs.size() - 1;
    }
    if (record->commit >= latest.commit) {
      newest = i;
      latest = *record;
    }
  }
  return newest;
}

std::vector<Input*> newest_first(const Inputs& inputs, std::size_t newest) {
  std::vector<Input*> ordered = {inputs[newest].get()};
  for (const auto& input : inputs) {
    if (input != inputs[newest]) {
      ordered.push_back(input.get());
    }
  }
  return ordered;
}

// The current checkpoints, from the latest back. Another program may keep two copies of a step.
std::vector<std::string> newest_names(const Listing& listing) {
  std::vector<std::string> names;
  const auto& rows = listing.checkpoints;
  std::optional<std::int64_t> step;
  for (auto row = std::find_if(rows.rbegin(), rows.rend(),
                               [&](const auto& each) { return each.name == listing.latest; });
       row != rows.rend(); ++row) {
    if (row->status == "ok" && (listing.is_run() || names.empty() || row->step != step)) {
      names.push_back(row->name);
      step = row->step;
    }
  }
  return names;
}

bool is_tensor(const Node& node) { return node.tensor() != nullptr; }

[[noreturn]] void fail_on_missing(const Node& node, const Input& has, const Input& lacks) {
  fail<MismatchError>(
      "cannot average: tensor {} is in {} but not in {}; choose a key under which they agree",
      quote(node.name), has.name(), lacks.name());
}

void require_match(const Node& ours, Input& first, const Node& theirs, Input& second,
                   ExpansionBudget& budget) {
  const auto& a = ours.value.as<Tensor>();
  const auto& b = theirs.value.as<Tensor>();
  if (a.dtype != b.dtype || a.shape != b.shape) {
    fail<MismatchError>(
        "cannot average: tensor {} is {} in {} but {} in {}; choose a key under which they agree",
        quote(ours.name), value_text(ours.value), first.name(), value_text(theirs.value),
        second.name());
  }
  if (ours.is_sparse_index && are_comparable(a, b)) {
    budget.spend(pass_bytes(a, b), ours.name);
    if (measure_distance(first, a, second, b).changed > 0) {
      first.check();
      second.check();
      fail<MismatchError>("cannot average: the sparse {} differ between {} and {}; make it dense",
                          quote(ours.name), first.name(), second.name());
    }
  }
}

}  // namespace

Average::Average(FileSystem& fs, std::span<const Path> paths, const std::optional<std::string>& key,
                 const AverageOptions& options)
    : inner_key_(options.keep_rest ? key : std::nullopt),
      inputs_(open_all(fs, paths, options.keep_rest ? std::nullopt : key)),
      newest_(find_newest(fs, paths, inputs_)),
      lazy_tensors_(newest_first(inputs_, newest_)) {
  if (options.keep_rest && !key) {
    throw UsageError("keeping the rest needs a key; name the part to average, such as 'model'");
  }
  const std::vector<Node> nodes = nodes_of(newest());
  std::vector<std::vector<Term>> terms = gather_terms(nodes);
  newest().keep_names();
  ExpansionBudget budget = lazy_tensors_.budget();
  std::unordered_set<const void*> done;  // Tensors and storages.
  std::vector<std::string> quantized;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    auto* tensor = nodes[i].value.get_if<Tensor>();
    if (tensor != nullptr && is_quantized(tensor->dtype)) {
      quantized.push_back(nodes[i].name);
    }
    if (tensor == nullptr || !is_fractional(tensor->dtype)) {
      continue;
    }
    Tensor mean = lazy_tensors_.mean(std::move(terms[i]), tensor->dtype);
    if (!done.insert(tensor).second && view_key(mean) != view_key(*tensor)) {
      fail<MismatchError>(
          "cannot average: tensor {} is one object with another in {}, but not in every input; "
          "choose a key that holds only one of them",
          quote(nodes[i].name), newest().name());
    }
    if (done.insert(mean.storage.get()).second) {
      budget.spend(mean.storage->size_bytes, nodes[i].name);
    }
    *tensor = std::move(mean);
    ++averaged_;
  }
  if (!quantized.empty()) {
    warn(compose("quantized tensors are not averaged, and come from {}: {}", newest().name(),
                 quote_some(quantized)));
  }
}

std::vector<Node> Average::nodes_of(const Input& input) const {
  return list_nodes(inner_key_ ? subtree(input.root(), *inner_key_, input.name()) : input.root());
}

// Finds, for each node that is a tensor, the tensor of that name in every input.
std::vector<std::vector<Term>> Average::gather_terms(const std::vector<Node>& nodes) {
  std::unordered_set<std::string_view> names;
  for (const Node& node : nodes) {
    if (is_tensor(node) && !names.insert(node.name).second) {
      fail<MismatchError>(
          "cannot average: {} has several tensors named {}, which could be mixed up; choose a key "
          "that leaves them out",
          newest().name(), quote(node.name));
    }
  }
  std::vector<std::vector<Term>> terms(nodes.size());
  for (Input* input : newest_first(inputs_, newest_)) {
    const std::vector<Node> theirs = nodes_of(*input);
    const auto matches = match_nodes(nodes, theirs, is_tensor);
    std::vector<bool> used(theirs.size());
    ExpansionBudget budget = lazy_tensors_.budget();
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      if (const auto match = matches[i]) {
        require_match(nodes[i], newest(), theirs[*match], *input, budget);
        terms[i].push_back({input, theirs[*match].value.as<Tensor>()});
        used[*match] = true;
      } else if (is_tensor(nodes[i])) {
        fail_on_missing(nodes[i], newest(), *input);
      }
    }
    for (std::size_t i = 0; i < theirs.size(); ++i) {
      if (is_tensor(theirs[i]) && !used[i]) {
        fail_on_missing(theirs[i], *input, newest());
      }
    }
  }
  return terms;
}

std::vector<Path> pick_checkpoints(FileSystem& fs, const Path& run, Pick pick, std::int64_t count) {
  if (count < 1) {
    fail<UsageError>("cannot average {} checkpoints; ask for at least one", count);
  }
  const Listing listing = list_folder(existing_folder(fs, run));
  std::vector<std::string> names = newest_names(listing);
  if (pick == Pick::Best && !names.empty()) {
    if (!listing.metric || !listing.mode) {
      fail<UsageError>("the run {} has no Best rule to rank by; use --last, or name the files",
                       quote_path(run));
    }
    names = listing.ranked;
    if (listing.is_run()) {  // A run's notes are of damage that the ranking may rest on.
      std::ranges::for_each(listing.notes, warn);
    }
  }
  if (names.size() < static_cast<std::size_t>(count)) {
    fail<UsageError>("cannot average {} checkpoints, as {} has {} to choose from; {}", count,
                     quote_path(run), names.size(),
                     names.empty() ? "name the files instead" : "ask for fewer");
  }
  names.resize(static_cast<std::size_t>(count));
  std::vector<Path> paths;
  for (const ListedCheckpoint& row : listing.checkpoints) {
    if (std::ranges::count(names, row.name) > 0) {
      paths.push_back(run / row.name);
    }
  }
  return paths;
}

Value average(const std::vector<Path>& paths, const std::optional<std::string>& key,
              const AverageOptions& options) {
  CycleGuard cycles;
  Average mean(real_file_system(), paths, key, options);
  walk(mean.root(), [&](const Value& node, const KeyPath& /*path*/) { cycles.watch(node); });
  load_storages(mean.root(),
                [&](auto destinations) { mean.lazy_tensors().read_into(destinations); });
  return std::move(cycles).attach_to(mean.root());
}

}  // namespace waypost
