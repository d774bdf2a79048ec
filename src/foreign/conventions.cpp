#include "foreign/conventions.hpp"

#include <algorithm>
#include <set>

#include "foreign/layouts/trainer_state.hpp"
#include "foreign/unsealed.hpp"
#include "format/dcp/metadata.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::string_view kSeveralModels = "multimodel";

std::set<std::string_view> models_in(const Entry& entry) {
  std::set<std::string_view> models;
  for (const Member& member : entry.record.members) {
    if (const std::string_view name = member.name; name.starts_with("model_")) {
      models.insert(name.substr(0, name.rfind('_')));
    }
  }
  return models;
}

// A Trainer loads its best checkpoint when it ends, and goes on without a word if that is gone. So
// the best stays under any rules, and is slim if they make any slim.
std::vector<KeepRule> rules_for_trainer(const Inventory& inventory, std::vector<KeepRule> keep) {
  for (const KeepRule& rule : keep) {
    if (!only_of(rule).empty() && std::ranges::count(only_of(rule), "model") == 0) {
      fail<UsageError>(
          "`only` names what to keep, and a Trainer's checkpoint is of no use without its weights; "
          "write only=model");
    }
  }
  const std::optional<Best>& ranking = inventory.settings().convention.ranking;
  const auto has_score = [&](const Entry* entry) {
    return entry->record.metrics.contains(ranking->metric);
  };
  const auto keeps_best = [&](const KeepRule& rule) {
    const auto* best = std::get_if<Best>(&rule);
    return best != nullptr && best->metric == ranking->metric && best->mode == ranking->mode;
  };
  if (ranking && std::ranges::any_of(inventory.current(), has_score) &&
      std::ranges::none_of(keep, keeps_best)) {
    keep.emplace_back(
        Best(1, ranking->metric, ranking->mode,
             makes_slim(keep) ? std::vector<std::string>{"model"} : std::vector<std::string>()));
  }
  return keep;
}

}  // namespace

bool may_be_named_by(const Convention& convention, std::string_view file) {
  if (convention.layout == kSeveralModels) {
    return file.starts_with("model_") || file.starts_with("opt_");
  }
  if (convention.layout == "scored") {
    return file.starts_with("ckpt_");
  }
  if (convention.layout == "joeynmt") {
    return file.ends_with(".ckpt") && file.front() >= '0' && file.front() <= '9';
  }
  return true;
}

bool is_governed_by(const Convention& convention, const Entry& entry) {
  const std::string& layout = convention.layout;
  if (layout == kSeveralModels) {
    // A ModelSaver's group is named after its one file.
    const auto& members = entry.record.members;
    return entry.shape == Shape::Group && !members.empty() && members.front().name != entry.name;
  }
  if (layout == "scored" || layout == "joeynmt") {
    return entry.shape == Shape::File && may_be_named_by(convention, entry.name);
  }
  return layout != "qucumber" && layout != "plain";  // A ModelSaver has neither rules nor links.
}

Pruning prune_any_folder(Inventory& inventory, bool dry_run, const std::vector<KeepRule>& keep) {
  inventory.rescan();
  const bool is_trainers = inventory.settings().convention.layout == kTrainerLayout;
  if (!keep.empty()) {
    inventory.apply_rules(is_trainers ? rules_for_trainer(inventory, keep) : keep);
  }
  const auto vet = [&](const RetentionPlan& plan) {
    const auto is_a_runs = [](const Entry* entry) {
      const auto& members = entry->record.members;
      return members.empty() ||
             (entry->shape == Shape::Directory && dcp_generation_of(members.front().name));
    };
    if (makes_slim(keep) && !is_trainers &&
        !(inventory.settings().convention.layout.empty() &&
          std::ranges::all_of(plan.considered, is_a_runs))) {
      fail<UsageError>(
          "the checkpoints in {} have another program's layout, and cannot be made slim; leave "
          "`only` out",
          quote_path(inventory.folder().path));
    }
    const auto differs = [&](const Entry* entry) {
      return models_in(*entry) != models_in(*plan.considered.front());
    };
    if (inventory.settings().convention.layout == kSeveralModels &&
        !(plan.unwanted.empty() && plan.spared.empty()) &&
        std::ranges::any_of(plan.considered, differs)) {
      fail<UsageError>(
          "the checkpoints in {} hold different models, so one limit may not be meant for all, and "
          "nothing was removed; use clean() of each Checkpoint object",
          quote_path(inventory.folder().path));
    }
  };
  return prune(inventory, dry_run, vet, is_trainers ? layouts::trainer_entry_of : nullptr);
}

}  // namespace waypost
