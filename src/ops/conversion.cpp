#include "ops/conversion.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "catalog/selection.hpp"
#include "catalog/state/manifest.hpp"
#include "ops/tree.hpp"
#include "run/files.hpp"
#include "value/dtype_table.hpp"
#include "value/messages.hpp"
#include "value/numbers.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

bool has_prefix(const Value& key, std::string_view prefix) {
  return key.kind() == Kind::String && key.as_string().starts_with(prefix);
}

// A state dict's `_metadata` is keyed by the names of modules, which have no final dot.
void strip_module_names(const Value& attributes, const std::string& prefix) {
  const auto* all = attributes.get_if<Dict>();
  const Value* metadata = all == nullptr ? nullptr : all->find("_metadata");
  if (metadata == nullptr || metadata->kind() != Kind::Dict) {
    return;
  }
  for (auto& [key, value] : metadata->as<Dict>().entries) {
    if (key.kind() == Kind::String && (key.as_string() + ".").starts_with(prefix)) {
      key = key.as_string().substr(std::min(prefix.size(), key.as_string().size()));
    }
  }
}

// Returns whether any key had the prefix.
bool strip_keys(Dict& dict, const std::string& prefix) {
  bool stripped = false;
  std::unordered_set<std::string> names;
  for (auto& [key, value] : dict.entries) {
    if (has_prefix(key, prefix)) {
      key = key.as_string().substr(prefix.size());
      stripped = true;
    }
    if (key.kind() == Kind::String && !names.insert(key.as_string()).second && stripped) {
      fail<UsageError>("without the prefix {}, two entries would be named {}", quote(prefix),
                       quote(key.as_string()));
    }
  }
  return stripped;
}

// Strips the prefix from the top level, and from each state dict below it.
bool strip_prefix(const Value& root, const std::string& prefix) {
  bool stripped = false;
  std::unordered_set<const void*> renamed;
  walk(root, [&](const Value& node, const KeyPath& path) {
    auto* dict = node.get_if<Dict>();
    const auto names_tensor = [&](const Dict::Entry& entry) {
      return entry.second.kind() == Kind::Tensor && has_prefix(entry.first, prefix);
    };
    if (dict != nullptr &&
        (path.size() == 1 ||
         std::any_of(dict->entries.begin(), dict->entries.end(), names_tensor)) &&
        strip_keys(*dict, prefix)) {
      stripped = true;
      if (renamed.insert(dict->attributes.identity()).second) {
        strip_module_names(dict->attributes, prefix);
      }
    }
  });
  return stripped;
}

Dict flatten(const std::vector<Node>& nodes, const std::string& root_name, ExpansionBudget budget,
             std::vector<std::string>& left_out) {
  Dict flat;
  std::unordered_set<std::string_view> names;
  for (const Node& node : nodes) {
    if (node.is_sparse_index) {
      fail<UsageError>("safetensors cannot hold the sparse tensor of {}; use a '.pt' name",
                       quote(node.name));
    }
    if (const Tensor* tensor = node.tensor()) {
      if (!names.insert(node.name).second) {
        fail<UsageError>("two tensors would both be named {} in safetensors; use a '.pt' name",
                         quote(node.name));
      }
      budget.spend(tensor->size_bytes(), node.name);
      flat.entries.emplace_back(nodes.size() == 1 ? root_name : node.name, node.value);
    } else if (node.is_leaf && nodes.size() > 1) {
      left_out.push_back(node.name);
    }
  }
  const auto* dict = nodes.front().value.get_if<Dict>();
  if (flat.entries.empty() && (dict == nullptr || !dict->entries.empty())) {
    throw UsageError(
        "there is no tensor to write, and safetensors holds no other; use a '.pt' name");
  }
  return flat;
}

// Gives the tensors their new dtype, and applies the sign flags that safetensors cannot record.
void recast(Input& input, LazyTensors& lazy_tensors, std::optional<DType> wanted, bool flat) {
  const std::vector<Node> nodes = list_nodes(input.root());
  input.keep_names();
  for (const Node& node : nodes) {
    auto* tensor = node.value.get_if<Tensor>();
    if (tensor == nullptr) {
      continue;
    }
    const bool changes = is_floating(tensor->dtype) && tensor->role != Tensor::Role::Storage;
    const DType dtype = changes ? wanted.value_or(tensor->dtype) : tensor->dtype;
    if (dtype == tensor->dtype && !(flat && (tensor->conjugated || tensor->negated))) {
      continue;
    }
    const bool numpy_lacks_it = dtype == DType::BFloat16 || item_size(dtype) == 1;
    *tensor = lazy_tensors.mean({{&input, *tensor}}, dtype);
    if (tensor->role == Tensor::Role::NumPy && numpy_lacks_it) {
      tensor->role = Tensor::Role::Plain;
    }
  }
}

// Whether it is a checkpoint in a folder that Waypost keeps, a member of one, or a link of the run.
bool belongs_to_a_run(FileSystem& fs, const Path& path) {
  const Folder folder{fs, path.parent_path()};
  const std::string name = path.filename();
  if (std::ranges::count(members_in(fs, folder.path / kManifestName), name, &Member::name) > 0) {
    return true;
  }
  if (!fs.stat(folder.state(), Links::Resolve)) {
    return false;
  }
  Inventory inventory(folder);
  inventory.rescan();
  const Settings& settings = inventory.settings();
  const bool is_link = name == settings.best_link || name == settings.latest_link;
  return (is_link && entry_for(inventory, path) != nullptr) ||
         std::ranges::any_of(inventory.entries(), [&](const Entry& entry) {
           const bool is_member = entry.shape == Shape::Group &&
                                  std::ranges::count(entry.record.members, name, &Member::name) > 0;
           return entry.is_own() && (entry.name == name || is_member);
         });
}

}  // namespace

DType floating_dtype_named(std::string_view name) {
  static constexpr auto kShort =
      std::to_array<std::pair<std::string_view, DType>>({{"fp16", DType::Float16},
                                                         {"half", DType::Float16},
                                                         {"bf16", DType::BFloat16},
                                                         {"fp32", DType::Float32},
                                                         {"float", DType::Float32},
                                                         {"fp64", DType::Float64},
                                                         {"double", DType::Float64}});
  const std::string_view bare = name.starts_with("torch.") ? name.substr(6) : name;
  auto dtype = dtype_from_name(bare);
  for (const auto& [alias, meant] : kShort) {
    dtype = alias == bare ? meant : dtype;
  }
  if (dtype && is_floating(*dtype)) {
    return *dtype;
  }
  std::string names;
  for (const DTypeInfo& info : dtype_table()) {
    names += is_floating(info.dtype) ? compose(", {}", info.name) : "";
  }
  fail<UsageError>("{} is no floating dtype; choose from{}", quote(name), names.substr(1));
}

void check_vacant(FileSystem& fs, const Output& output) {
  const Path path = absolute_path(output.path);
  if (fs.stat(path, Links::Keep) && belongs_to_a_run(fs, path)) {
    fail<UsageError>(
        "{} belongs to a run, which would lose that checkpoint; choose another name. To keep only "
        "the weights of old "
        "checkpoints, give a keep rule only=['model'], or run 'waypost prune' with a rule such as "
        "--keep best:1:val_loss:min:only=model",
        quote_path(output.path));
  }
  if (output.overwrite == Overwrite::No && fs.stat(path, Links::Keep)) {
    if (const auto info = fs.stat(path, Links::Resolve); info && info->type != FileType::Regular) {
      fail<UsageError>("{} exists, and is no file that could be replaced; choose another name",
                       quote_path(output.path));
    }
    fail<UsageError>("{} exists; choose another name, or pass --force to replace it",
                     quote_path(output.path));
  }
}

Written write_output(FileSystem& fs, const Value& root, const std::optional<std::string>& key,
                     LazyTensors& lazy_tensors, const Output& output) {
  Written written;
  const std::string prefix = output.strip_prefix.value_or("");
  bool stripped = prefix.empty() || strip_prefix(root, prefix);
  const std::vector<Node> nodes = list_nodes(root);
  written.tensors = static_cast<std::size_t>(std::count_if(
      nodes.begin(), nodes.end(), [](const Node& node) { return node.tensor() != nullptr; }));
  Value contents = root;
  if (is_safetensors_name(output.path)) {
    contents = flatten(nodes, key.value_or("tensor"), lazy_tensors.budget(), written.left_out);
    stripped = stripped || strip_keys(contents.as<Dict>(), prefix);
  }
  if (!stripped) {
    fail<UsageError>(
        "no key starts with {}; 'waypost show' lists the keys. A pickled module's names "
        "can be changed only for safetensors",
        quote(prefix));
  }
  save_file(fs, contents, output.path, &lazy_tensors, output.overwrite);
  written.size_bytes = fs.stat(output.path, Links::Resolve).value_or(FileInfo()).size;
  return written;
}

Written convert(FileSystem& fs, const Path& path, const std::optional<std::string>& key,
                std::optional<DType> dtype, const Output& output) {
  check_vacant(fs, output);
  Input input(fs, path, key);
  LazyTensors lazy_tensors({&input});
  recast(input, lazy_tensors, dtype, is_safetensors_name(output.path));
  return write_output(fs, input.root(), key, lazy_tensors, output);
}

}  // namespace waypost
