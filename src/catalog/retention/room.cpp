#include "catalog/retention/room.hpp"

#include <algorithm>

#include "catalog/retention/slimmer.hpp"
#include "catalog/retention/spelling.hpp"

namespace waypost {
namespace {

// Null for a rule that has no count.
std::int64_t* count_in(KeepRule& rule) {
  auto* last = std::get_if<Last>(&rule);
  auto* best = std::get_if<Best>(&rule);
  return last != nullptr ? &last->n : best != nullptr ? &best->n : nullptr;
}

// At worst, no Best rule keeps a checkpoint that another rule does.
double most_kept_bytes(const Inventory& inventory, const Entry& newest) {
  Inventory unchanged = inventory;
  Slimmer slimmer(unchanged, {});
  const auto whole = static_cast<double>(newest.size);
  double kept = whole;
  for (KeepRule rule : inventory.rules()) {
    const std::int64_t* count = count_in(rule);
    const auto slim =
        only_of(rule).empty() ? std::nullopt : slimmer.size_if_slim({newest, only_of(rule)});
    const std::int64_t more =
        count == nullptr ? 1 : *count - (std::holds_alternative<Last>(rule) ? 1 : 0);
    kept += static_cast<double>(more) * static_cast<double>(slim.value_or(newest.size));
  }
  return kept;
}

// Each keeps less than the one before. The first is the run's own.
std::vector<std::vector<KeepRule>> tighter_rules(const Inventory& inventory) {
  std::vector<std::vector<KeepRule>> choices = {inventory.rules()};
  std::vector<KeepRule> rules = inventory.rules();
  std::int64_t most = std::ssize(inventory.entries());
  if (rules.empty()) {
    rules.emplace_back(Last(std::max<std::int64_t>(most, 1)));
  }
  while ((most /= 2) >= 1) {
    for (KeepRule& rule : rules) {
      if (std::int64_t* count = count_in(rule)) {
        *count = std::min(*count, most);
      } else {
        auto& every = std::get<Every>(rule);
        every.steps *= every.steps < INT64_MAX / 2 ? 2 : 1;
        every.time *= 2;
      }
    }
    choices.push_back(rules);
  }
  std::erase_if(rules, [](const KeepRule& rule) { return !std::holds_alternative<Best>(rule); });
  rules.insert(rules.begin(), Last(1));
  choices.push_back(std::move(rules));
  return choices;
}

}  // namespace

std::optional<std::string> forecast_full_disk(const Inventory& inventory) {
  const Folder& folder = inventory.folder();
  const auto free = folder.fs.free_bytes(folder.path);
  const auto current = inventory.current();
  if (!free || current.empty()) {
    return std::nullopt;
  }
  std::uint64_t room = *free;
  for (const Entry* entry : current) {
    const bool will_go = !inventory.rules().empty() && !entry->pinned &&
                         are_same_rules(entry->record.rules, inventory.rules());
    room += will_go || entry == current.back() ? entry->size : 0;
  }
  // A save is written before the one that it displaces is retired.
  const double needed =
      most_kept_bytes(inventory, *current.back()) + static_cast<double>(current.back()->size);
  if (needed <= static_cast<double>(room)) {
    return std::nullopt;
  }
  return compose(
      "what {} will keep cannot fit on its disk: with checkpoints of {}, it needs up to {} and has "
      "room for {}. Free some "
      "space, keep fewer, or leave the optimizer out of old ones with only=['model']",
      quote_path(folder.path), size_text(current.back()->size),
      size_text(static_cast<std::uint64_t>(std::min(needed, 1e19))), size_text(room));
}

std::string remedy_for_full_disk(Inventory inventory, std::uint64_t size_bytes) {
  std::string remedy = "Free some space, since pruning this run would free none.";
  std::uint64_t most_freed = 0;
  for (const std::vector<KeepRule>& rules : tighter_rules(inventory)) {
    inventory.apply_rules(rules);
    const auto unwanted = plan_retention(inventory, {RetentionOptions::Reach::Abandoned}).unwanted;
    std::uint64_t freed = 0;
    for (const Entry* entry : unwanted) {
      freed += entry->size;
    }
    if (freed > most_freed && most_freed < size_bytes) {
      most_freed = freed;
      remedy = compose(
          "Free some space, or keep fewer checkpoints. This removes {} of the {} here, and frees "
          "{}:\n  waypost prune {}",
          unwanted.size(), inventory.entries().size(), size_text(freed),
          quote_argument(inventory.folder().path));
      for (const KeepRule& rule : rules) {  // Even the run's own, which may not have been stored.
        remedy += " --keep " + quote_argument(rule_argument(rule));
      }
    }
  }
  return remedy + "\nNot saved";  // The path follows, and must stay off the command's line.
}

}  // namespace waypost
