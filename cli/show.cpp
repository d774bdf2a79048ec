#include <algorithm>
#include <cmath>

#include "command.hpp"
#include "json_output.hpp"
#include "ops/contents.hpp"
#include "ops/outline.hpp"
#include "progress.hpp"
#include "run/info.hpp"
#include "terminal.hpp"
#include "value/describe.hpp"
#include "value/walk.hpp"
#include "value_json.hpp"

namespace waypost::cli {
namespace {

constexpr std::size_t kDeepestIndent = 30;

Table::Cell note_cell(const Contents& contents, const Line& line) {
  const Node& node = contents.nodes[line.node];
  std::string note;
  const auto add = [&](const std::string& text) { note += (note.empty() ? "" : "; ") + text; };
  if (const Tensor* tensor = node.tensor(); tensor != nullptr && tensor->storage->device != "cpu") {
    add(tensor->storage->device);
  }
  if (const auto twin = node.same_as ? node.same_as : contents.facts[line.node].tied_to) {
    add((node.same_as ? "the same as " : "tied to ") + quote(contents.nodes[*twin].name));
  }
  if (line.alike > 0) {
    add(compose("and {} more like it", line.alike));
  }
  return {note, Colour::Dim};
}

void add_statistics(const std::optional<Statistics>& found, std::vector<Table::Cell>& cells) {
  if (!found) {
    cells.resize(cells.size() + 5);
    return;
  }
  for (const double number : {found->min, found->max, found->mean}) {
    cells.push_back({std::isnan(number) ? "-" : compose("{:.4g}", number)});
  }
  for (const std::uint64_t count : {found->nans, found->infinities}) {
    cells.push_back({std::to_string(count), count > 0 ? Colour::Red : Colour::None});
  }
}

void print_tree(const Contents& contents, bool fold, bool statistics) {
  Table table(statistics ? "llrrrrrrl" : "llrl");
  if (statistics) {
    std::vector<Table::Cell> heading;
    for (const char* title : {"KEY", "VALUE", "SIZE", "MIN", "MAX", "MEAN", "NAN", "INF"}) {
      heading.push_back({title, Colour::Bold});
    }
    table.add(std::move(heading));
  }
  bool folded = false;
  for (const Line& line : outline(contents, fold)) {
    const Node& node = contents.nodes[line.node];
    const Facts& facts = contents.facts[line.node];
    const std::string indent(2 * std::min(line.depth, kDeepestIndent), ' ');
    folded = folded || line.skipped + line.alike > 0;
    if (line.skipped > 0) {
      table.add({{compose("{}... {} more", indent, line.skipped), Colour::Dim}});
      continue;
    }
    std::string text =
        node.is_leaf && !node.same_as ? value_text(node.value) : type_text(node.value);
    text += node.is_leaf || facts.tensors == 0 ? "" : ", " + count_text(facts.tensors, "tensor");
    std::vector<Table::Cell> cells = {
        {indent + (line.node == 0 ? node.name : node.key),
         node.is_leaf ? Colour::None : Colour::Bold},
        {text, node.is_leaf ? Colour::None : Colour::Dim},
        {facts.tensors > 0 && !facts.tied_to ? size_text(facts.size_bytes) : ""}};
    if (statistics) {
      add_statistics(facts.statistics, cells);
    }
    cells.push_back(note_cell(contents, line));
    table.add(std::move(cells));
  }
  table.print();
  if (folded) {
    print_line(paint("Some entries are folded; --all lists them.", Colour::Dim));
  }
}

Json tensor_json(const Contents& contents, std::size_t position, bool statistics) {
  const Node& node = contents.nodes[position];
  const auto& tensor = node.value.as<Tensor>();
  const Facts& facts = contents.facts[position];
  Json json = {{"key", node.name},
               {"dtype", dtype_name(tensor.dtype)},
               {"shape", tensor.shape},
               {"size", contents.facts[facts.tied_to.value_or(position)].size_bytes},
               {"device", tensor.storage->device},
               {"tied_to", facts.tied_to ? Json(contents.nodes[*facts.tied_to].name) : Json()}};
  if (const auto& found = facts.statistics) {
    const auto known = [](double number) {
      return std::isnan(number) ? Json() : number_json(number);
    };
    json["stats"] = {{"min", known(found->min)},
                     {"max", known(found->max)},
                     {"mean", known(found->mean)},
                     {"nan", found->nans},
                     {"inf", found->infinities}};
  } else if (statistics) {
    json["stats"] = nullptr;
  }
  return json;
}

Json value_json(const Contents& contents, const Node& node) {
  return {{"key", node.name},
          {"type", type_text(node.value)},
          {"value", leaf_json(node.value)},
          {"same_as", node.same_as ? Json(contents.nodes[*node.same_as].name) : Json()}};
}

// These are no entries of the checkpoint, so they are printed apart from its tree.
void print_info(const Value& info) {
  Table table("ll");
  bool is_empty = true;
  for (const Node& node : list_nodes(info)) {
    const bool is_absent =
        node.key == node.name && (node.value.is_none() || node.key == "versions");
    if (node.is_leaf && !is_absent) {
      table.add({{"  " + node.name}, {value_text(node.value)}});
      is_empty = false;
    }
  }
  if (!is_empty) {
    print_line(paint("Saved with:", Colour::Bold));
    table.print();
  }
}

class Show final : public Command {
 public:
  Usage usage() override {
    return {"show",
            "Print the keys, dtypes, shapes and sizes in a checkpoint",
            "  waypost show model.pt\n"
            "  waypost show runs/demo/best.pt --key model --stats\n",
            {{"FILE", &path_, "A checkpoint, or an index of shards", true},
             {"--key", &key_, "Only this part, as a dotted path"},
             {"--stats", &statistics_, "Read the tensors, for their range, mean, NaNs and Infs"},
             {"--all", &all_, "Fold nothing"}}};
  }

  Status run(bool json) override {
    Input input(real_file_system(), path_, key_);
    ProgressBar bar("reading");
    const Contents contents = read_contents(input, statistics_);
    bar.clear();
    const Index& index = input.reader().index();
    const Facts& total = contents.facts.front();
    if (json) {
      print_json(contents_json(index, contents));
      return Status::Fine;
    }
    print_line(printable(compose("{}: {}, {}, {}{}", path_, format_name(index.format),
                                 count_text(total.tensors, "tensor"), size_text(total.size_bytes),
                                 index.checksummed ? "" : ", no checksums")));
    print_tree(contents, !all_, statistics_);
    if (!key_) {
      print_info(read_info(index));
    }
    return Status::Fine;
  }

 private:
  Json contents_json(const Index& index, const Contents& contents) const {
    Json tensors = Json::array();
    Json values = Json::array();
    for (std::size_t i = 0; i < contents.nodes.size(); ++i) {
      const Node& node = contents.nodes[i];
      if (node.tensor() != nullptr) {
        tensors.push_back(tensor_json(contents, i, statistics_));
      } else if (node.is_leaf || node.value.kind() == Kind::Object) {
        values.push_back(value_json(contents, node));
      }
    }
    return {{"path", path_},
            {"format", format_name(index.format)},
            {"checksummed", index.checksummed},
            {"size", contents.facts.front().size_bytes},
            {"tensors", std::move(tensors)},
            {"values", std::move(values)},
            {"info", plain_json(read_info(index))}};
  }

  std::string path_;
  std::optional<std::string> key_;
  bool statistics_ = false;
  bool all_ = false;
};

}  // namespace

std::unique_ptr<Command> make_show() { return std::make_unique<Show>(); }

}  // namespace waypost::cli
