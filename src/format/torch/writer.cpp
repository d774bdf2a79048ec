#include "format/torch/writer.hpp"

#include <algorithm>
#include <iterator>

#include "format/pickle/ownership.hpp"
#include "format/pickle/writer.hpp"
#include "format/torch/dialect.hpp"
#include "format/torch/storage_layout.hpp"
#include "format/zip/layout.hpp"
#include "format/zip/writer.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

std::vector<const Tensor*> collect_tensors(const Value& root) {
  std::vector<const Tensor*> tensors;
  walk(root, [&](const Value& node, const KeyPath& path) {
    if (const auto* tensor = node.get_if<Tensor>()) {
      auto problem = geometry_problem(*tensor);
      if (tensor->role != Tensor::Role::Storage &&
          is_quantized(tensor->dtype) == tensor->quantization.is_none()) {
        problem = "needs quantization parameters if its dtype is quantized, and only then";
      }
      if (problem) {
        fail<UsageError>("tensor {} {}", quote(path_text(path)), *problem);
      }
      tensors.push_back(tensor);
    }
  });
  return tensors;
}

bool is_array(const Tensor* tensor) { return tensor->role == Tensor::Role::NumPy; }

// These load as they would from a pickle: as arrays, each with memory of its own. Two DataFrames
// may share memory until one is written to, which only pandas knows.
std::unordered_set<const Tensor*> arrays_of_objects(const Value& root,
                                                    std::span<const Tensor* const> tensors) {
  std::unordered_set<const Tensor*> arrays;
  if (std::ranges::any_of(tensors, is_array)) {
    const auto owned = owned_by_objects(root);
    std::ranges::copy_if(tensors, std::inserter(arrays, arrays.end()), [&](const Tensor* each) {
      return is_array(each) && owned.contains(each);
    });
  }
  return arrays;
}

class TorchPickler final : public PickleWriter {
 public:
  TorchPickler(std::span<const Tensor* const> tensors,
               const std::unordered_set<const Tensor*>& arrays, const StorageLayout& layout,
               std::span<const std::string> keys)
      : layout_(layout), keys_(keys), arrays_(arrays) {
    placements_.reserve(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      placements_.emplace(tensors[i], &layout.placements[i]);
    }
  }

 private:
  void tensor(const Tensor& tensor) override {
    if (tensor.role == Tensor::Role::Storage) {
      storage(tensor);
    } else if (tensor.role == Tensor::Role::Parameter) {
      parameter(tensor);
    } else if (!tensor.subclass.is_none() || !tensor.attributes.is_none()) {
      subclass(tensor);
    } else if (arrays_.contains(&tensor)) {
      array(tensor);
    } else {
      plain(tensor, tensor.requires_grad);
    }
  }

  void plain(const Tensor& tensor, bool requires_grad) {
    function(tensor);
    arguments(tensor, requires_grad);
    op(Op::Reduce);
  }

  // Writes `tensor.cpu().numpy()`. torch cannot hand over a dtype that only ml_dtypes gives NumPy,
  // so such an array travels as integers.
  void array(const Tensor& tensor) {
    const std::string_view dtype = dtype_name(tensor.dtype);
    const bool as_integers = dtype.starts_with("bfloat") || dtype.starts_with("float8");
    if (as_integers) {
      name("numpy", "ndarray.view");
    }
    name("torch", "Tensor.numpy");
    if (as_integers) {
      name("torch", "Tensor.view");
    }
    name("torch", "Tensor.cpu");
    plain(tensor, false);
    call(Op::Tuple1);
    if (as_integers) {
      name("torch", item_size(tensor.dtype) == 1 ? "int8" : "int16");
      call(Op::Tuple2);
    }
    call(Op::Tuple1);
    if (as_integers) {
      name("ml_dtypes", dtype);
      call(Op::Tuple2);
    }
  }

  void call(Op gather_arguments) {
    op(gather_arguments);
    op(Op::Reduce);
  }

  void parameter(const Tensor& tensor) {
    const bool bare = tensor.attributes.is_none();
    name("torch._utils", bare ? "_rebuild_parameter" : "_rebuild_parameter_with_state");
    op(Op::Mark);
    plain(tensor, false);
    boolean(tensor.requires_grad);
    no_hooks();
    if (!bare) {
      value(tensor.attributes);
    }
    op(Op::Tuple);
    op(Op::Reduce);
  }

  void subclass(const Tensor& tensor) {
    name("torch._tensor", "_rebuild_from_type_v2");
    op(Op::Mark);
    function(tensor);
    if (tensor.subclass.is_none()) {
      name("torch", "Tensor");
    } else {
      value(tensor.subclass);
    }
    arguments(tensor, tensor.requires_grad);
    value(tensor.attributes);
    op(Op::Tuple);
    op(Op::Reduce);
  }

  static bool is_typed(const Tensor& tensor) {
    return !dtype_info(tensor.dtype).storage_class.empty();
  }

  void function(const Tensor& tensor) {
    name("torch._utils", is_quantized(tensor.dtype) ? "_rebuild_qtensor"
                         : is_typed(tensor)         ? "_rebuild_tensor_v2"
                                                    : "_rebuild_tensor_v3");
  }

  void arguments(const Tensor& tensor, bool requires_grad) {
    const Placement& placement = *placements_.at(&tensor);
    op(Op::Mark);
    storage(tensor);
    integer(placement.offset);
    integers(tensor.shape);
    integers(placement.repacked ? row_major_strides(tensor.shape) : tensor.strides);
    if (is_quantized(tensor.dtype)) {
      value(tensor.quantization);
    }
    boolean(requires_grad);
    no_hooks();
    if (!is_typed(tensor)) {
      name("torch", dtype_name(tensor.dtype));
    }
    if (tensor.conjugated || tensor.negated) {
      op(Op::EmptyDict);
      flag("conj", tensor.conjugated);
      flag("neg", tensor.negated);
    }
    op(Op::Tuple);
  }

  // torch looks at whether the key is there, and not at its value.
  void flag(const char* key, bool set) {
    if (set) {
      word(key);
      boolean(true);
      op(Op::SetItem);
    }
  }

  void storage(const Tensor& tensor) {
    const std::size_t record = placements_.at(&tensor)->record;
    const std::uint64_t size_bytes = layout_.records[record].size_bytes();
    op(Op::Mark);
    word("storage");
    if (is_typed(tensor) && (tensor.role != Tensor::Role::Storage || tensor.subclass.is_none())) {
      name("torch", dtype_info(tensor.dtype).storage_class);
    } else {
      name("torch.storage", "UntypedStorage");
    }
    text(keys_[record]);
    word(tensor.storage->device);
    integer(
        static_cast<std::int64_t>(size_bytes / (is_typed(tensor) ? item_size(tensor.dtype) : 1)));
    op(Op::Tuple);
    op(Op::BinPersId);
  }

  void integers(const Tensor::Shape& numbers) {
    op(Op::Mark);
    for (const std::int64_t number : numbers) {
      integer(number);
    }
    op(Op::Tuple);
  }

  void no_hooks() {
    name("collections", "OrderedDict");
    op(Op::EmptyTuple);
    op(Op::Reduce);
  }

  const StorageLayout& layout_;
  std::span<const std::string> keys_;
  const std::unordered_set<const Tensor*>& arrays_;  // Those that belong to objects.
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<const Tensor*, const Placement*> placements_{&arena_};
};

using LayOut = StorageLayout (*)(std::span<const Tensor* const>,
                                 const std::unordered_set<const Tensor*>&);

std::vector<ZipInput> records_of(const Document& document, std::string record, LayOut arrange) {
  const std::vector<const Tensor*> tensors = collect_tensors(document.root);
  const auto arrays = arrays_of_objects(document.root, tensors);
  StorageLayout layout = arrange(tensors, arrays);
  std::vector<std::string> keys(layout.records.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::size_t index = layout.placements[i].record;
    keys[index] = std::to_string(index);
    keys[index] += tensors[i]->role == Tensor::Role::NumPy ? kNumPyKeySuffix : "";
  }

  // No `.format_version`: that would promise torch the exact layout of its own writer.
  std::vector<ZipInput> inputs;
  inputs.reserve(keys.size() + 6);
  inputs.push_back({std::string(kRecordEntry), tensor_of_bytes(std::move(record))});
  inputs.push_back(
      {"data.pkl",
       tensor_of_bytes(TorchPickler(tensors, arrays, layout, keys).write(document.root))});
  inputs.push_back({"byteorder", tensor_of_bytes("little")});
  inputs.push_back({"version", tensor_of_bytes("3\n")});
  if (!document.notes.empty()) {
    inputs.push_back({std::string(kNotesEntry), tensor_of_bytes(document.notes)});
  }
  if (!document.info.empty()) {
    inputs.push_back({std::string(kInfoEntry), tensor_of_bytes(document.info)});
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    inputs.push_back({"data/" + keys[i], std::move(layout.records[i])});
  }
  return inputs;
}

}  // namespace

Plan plan_torch_file(const Document& document, std::string record, LateContents final_record) {
  return plan_zip(records_of(document, std::move(record), lay_out), std::move(final_record));
}

Plan plan_torch_copy(const Document& document, std::string record) {
  return plan_zip(records_of(document, std::move(record), [](auto tensors, const auto& /*arrays*/) {
    return lay_out_as_stored(tensors);
  }));
}

}  // namespace waypost
