#include "foreign/layouts/file_probe.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/pickle/numpy.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"
#include "value/numbers.hpp"

namespace waypost::layouts {
namespace {

// A score may be a view, and only a whole storage can be checked.
constexpr std::uint64_t kMostScoreStorageBytes = 64U << 10U;
// Beyond this, a dict's numbers are data and not metrics.
constexpr std::size_t kMostNumbers = 256;

std::optional<double> decode_score(DType dtype, const std::byte* bytes) {
  constexpr std::array kScoreTypes = {DType::Float64,  DType::Float32, DType::Float16,
                                      DType::BFloat16, DType::Int64,   DType::Int32};
  if (std::find(kScoreTypes.begin(), kScoreTypes.end(), dtype) == kScoreTypes.end()) {
    return std::nullopt;
  }
  double number = 0;
  decode_numbers(dtype, bytes, {&number, 1});
  return number;
}

// A state dict has single-element tensors too, such as "bias" and "norm.num_batches_tracked".
bool is_weight(const std::string& key, const Value& value) {
  const auto* tensor = value.get_if<Tensor>();
  return tensor != nullptr && (!tensor->shape.empty() || key.find('.') != key.npos);
}

}  // namespace

Value entry_of(const Value& dict, const char* key) {
  const auto* entries = dict.get_if<Dict>();
  const Value* found = entries == nullptr ? nullptr : entries->find(key);
  return found == nullptr ? Value() : *found;
}

void add_file(Found& found, const Folder& folder, const std::string& name) {
  const auto info = folder.fs.stat(folder.path / name, Links::Resolve);
  if (info && info->type != FileType::Directory) {
    found.files.push_back(name);
    found.size += info->size;
    found.modified_ns = std::max(found.modified_ns, info->modified_ns);
  }
}

void blame_on(Found& found, const Error& error) {
  if (!found.has_fault()) {
    found.problem = error.what();
    found.foreign = false;
    found.unreadable = dynamic_cast<const DamagedError*>(&error) == nullptr;
  }
}

template <class Work>
void FileProbe::attempt(const Work& work) {
  try {
    work();
  } catch (const DamagedFile& damage) {
    found_.problem = damage.problem();
    found_.foreign = damage.report().foreign;
  } catch (const Error& error) {
    found_.problem = error.what();
    found_.unreadable = true;
  }
}

FileProbe::FileProbe(const Folder& folder, const CheckpointFile& file) {
  poll_interrupt();
  found_.id = file.name;
  attempt([&] {
    add_file(found_, folder, file.name);
    for (const std::string& shard : file.shards) {
      add_file(found_, folder, shard);
    }
    reader_.emplace(folder.fs, folder.path / file.name, Check::WhatIsRead);
  });
}

void FileProbe::blame(Found& whole) const {
  if (!whole.has_fault() && !found_.is_sound()) {
    whole.problem = compose("in {}, {}", quote_path(Path(found_.id).filename()), found_.problem);
    whole.unreadable = found_.unreadable;
    whole.foreign = found_.foreign;
  }
}

Value FileProbe::entry(const char* key) const {
  return reader_ ? entry_of(reader_->root(), key) : Value();
}

std::optional<double> FileProbe::number(const Value& value) {
  if (const auto* tensor = value.get_if<Tensor>()) {
    return element(*tensor);
  }
  const Value plain = numpy_number(value).value_or(value);
  const bool numeric = plain.kind() == Kind::Int || plain.kind() == Kind::Float;
  return numeric ? std::optional(plain.as_float()) : std::nullopt;
}

std::optional<double> FileProbe::element(const Tensor& tensor) {
  if (!reader_ || tensor.element_count() != 1 ||
      tensor.storage->size_bytes > kMostScoreStorageBytes) {
    return std::nullopt;
  }
  std::vector<std::byte> bytes(tensor.storage->size_bytes);
  const Destination destination{tensor.storage.get(), bytes.data()};
  const Reader& reader = *reader_;
  std::optional<double> value;
  attempt([&] {
    reader.read_into({&destination, 1});
    value = decode_score(tensor.dtype,
                         &bytes[static_cast<std::size_t>(tensor.offset) * item_size(tensor.dtype)]);
  });
  return value && tensor.negated ? -*value : value;
}

std::optional<std::int64_t> FileProbe::whole_number(const Value& stored) {
  const auto value = number(stored);
  return value && std::abs(*value) < 0x1p63 && *value == std::floor(*value)
             ? std::optional(static_cast<std::int64_t>(*value))
             : std::nullopt;
}

Metrics FileProbe::numbers() {
  Metrics numbers;
  std::size_t tried = 0;
  for (const Value& holder : {reader_ ? reader_->root() : Value(), entry("metrics")}) {
    const auto* dict = holder.get_if<Dict>();
    if (dict == nullptr) {
      continue;
    }
    for (const auto& [key, value] : dict->entries) {
      if (key.kind() != Kind::String || is_weight(key.as_string(), value) ||
          ++tried > kMostNumbers) {
        continue;
      }
      if (const auto found = number(value)) {
        numbers[key.as_string()] = *found;
      }
    }
  }
  return numbers;
}

}  // namespace waypost::layouts
