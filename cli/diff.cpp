#include "command.hpp"
#include "json_output.hpp"
#include "ops/difference.hpp"
#include "progress.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

std::vector<Table::Cell> change_cells(const Change& change) {
  if (!change.before || !change.after) {
    return {{change.after ? "+" : "-", change.after ? Colour::Green : Colour::Red},
            {change.key},
            {change.after.value_or(change.before.value_or(""))}};
  }
  const bool alike = *change.before == *change.after;
  std::vector<Table::Cell> cells = {
      {"~", Colour::Yellow},
      {change.key},
      {alike ? *change.before : *change.before + " -> " + *change.after}};
  if (const auto& distance = change.distance; distance && distance->changed > 0) {
    cells.push_back({compose("largest {:.3g}", distance->largest)});
    cells.push_back({compose("relative {:.3g}", distance->relative)});
    cells.push_back({compose("{} of {} changed", distance->changed, change.elements), Colour::Dim});
  } else if (distance && !alike) {
    cells.push_back({"equal values", Colour::Dim});
  } else if (alike) {
    cells.push_back({"differs past what is shown", Colour::Dim});
  }
  return cells;
}

void print_difference(const Difference& difference) {
  Table table("llllll");
  std::size_t added = 0;
  std::size_t removed = 0;
  for (const Change& change : difference.changes) {
    added += change.before ? 0U : 1U;
    removed += change.after ? 0U : 1U;
    table.add(change_cells(change));
  }
  table.print();
  print_line(difference.changes.empty()
                 ? compose("no difference in {}", count_text(difference.same, "key"))
                 : compose("{} changed, {} added, {} removed, {} the same",
                           difference.changes.size() - added - removed, added, removed,
                           difference.same));
}

Json difference_json(const Difference& difference) {
  Json added = Json::array();
  Json removed = Json::array();
  Json changed = Json::array();
  for (const Change& change : difference.changes) {
    if (!change.before || !change.after) {
      (change.after ? added : removed).push_back(change.key);
      continue;
    }
    const auto& distance = change.distance;
    changed.push_back({{"key", change.key},
                       {"before", *change.before},
                       {"after", *change.after},
                       {"largest", distance ? number_json(distance->largest) : Json()},
                       {"relative", distance ? number_json(distance->relative) : Json()},
                       {"elements", distance ? Json(distance->changed) : Json()}});
  }
  return {{"equal", difference.changes.empty()},
          {"added", std::move(added)},
          {"removed", std::move(removed)},
          {"changed", std::move(changed)},
          {"same", difference.same}};
}

class Diff final : public Command {
 public:
  Usage usage() override {
    return {"diff",
            "Compare two checkpoints, key by key",
            "  waypost diff runs/demo/best.pt runs/demo/latest.pt --key model\n"
            "  waypost diff model.pt model.safetensors\n",
            {{"BEFORE", &before_, "The checkpoint to measure from", true},
             {"AFTER", &after_, "The other checkpoint", true},
             {"--key", &key_, "Only this part of each, as a dotted path"}}};
  }

  Status run(bool json) override {
    ProgressBar bar("comparing");
    const Difference difference = compare_files(real_file_system(), before_, after_, key_);
    bar.clear();
    if (json) {
      print_json(difference_json(difference));
    } else {
      print_difference(difference);
    }
    return difference.changes.empty() ? Status::Fine : Status::Found;
  }

 private:
  std::string before_;
  std::string after_;
  std::optional<std::string> key_;
};

}  // namespace

std::unique_ptr<Command> make_diff() { return std::make_unique<Diff>(); }

}  // namespace waypost::cli
