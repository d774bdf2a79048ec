#include "format/nan_search.hpp"

#include <unordered_set>

#include "format/blob_parts.hpp"
#include "value/nan.hpp"
#include "value/numbers.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

bool lies_under(const std::unordered_set<std::string_view>& roots, std::string_view path) {
  for (std::size_t end = path.size(); end != 0 && end != path.npos;
       end = path.rfind('.', end - 1)) {
    if (roots.contains(path.substr(0, end))) {
      return true;
    }
  }
  return false;
}

bool is_stored_with_nan(const Reader& reader, const Tensor& tensor) {
  constexpr std::uint64_t kPieceBytes = 8U << 20U;
  const std::uint64_t size_bytes = tensor.storage->size_bytes;
  std::vector<std::byte> buffer(std::min(kPieceBytes, size_bytes));
  BlobPartReader progress;
  for (std::uint64_t at = 0; at < size_bytes; at += kPieceBytes) {
    const StoragePart piece{tensor.storage.get(), at,
                            std::span(buffer).first(std::min(kPieceBytes, size_bytes - at))};
    reader.read_parts({&piece, 1}, progress);
    if (holds_nan(tensor.dtype, piece.into)) {
      return true;
    }
  }
  return false;
}

}  // namespace

NanSearch::Start NanSearch::start_of(const Tensor& tensor) {
  if (!is_fractional(tensor.dtype) || !tensor.storage) {
    return {};
  }
  return tensor.storage->data != nullptr ? Start(tensor.data(), 0)
                                         : Start(tensor.storage.get(), tensor.offset);
}

void NanSearch::attach(Plan& plan, const Value& root) {
  if (trained_.empty()) {
    return;
  }
  walk(root, [&](const Value& node, const KeyPath& path) {
    const auto* tensor = node.get_if<Tensor>();
    // A key that is a container may be changed by the caller, once the save has returned.
    const bool is_plain = path.back().kind() < Kind::List;
    nodes_.push_back({path.size() - 1, is_plain ? path.back() : key_text(path.back()),
                      tensor == nullptr ? Start() : start_of(*tensor)});
  });
  part_starts_.reserve(plan.parts.size());
  for (Part& part : plan.parts) {
    if (part_starts_.emplace_back(start_of(part.source)) != Start()) {
      part.searched_as = part.source.dtype;
    }
  }
  plan.on_nan = [this](std::size_t part) { with_nan_.insert(part_starts_[part]); };
}

std::vector<std::string> NanSearch::found() const {
  return with_nan_.empty() ? std::vector<std::string>() : trained_tensors(true);
}

bool NanSearch::is_widespread() const {
  const std::size_t count = found().size();
  return count > 1 && 2 * count > trained_tensors(false).size();
}

std::vector<std::string> NanSearch::trained_tensors(bool only_with_nan) const {
  std::vector<std::string> paths;
  const std::unordered_set<std::string_view> roots(trained_.begin(), trained_.end());
  KeyPath path;
  for (const Node& node : nodes_) {
    path.resize(node.depth);
    path.push_back(node.key);
    if ((only_with_nan ? with_nan_.contains(node.start) : node.start != Start()) &&
        lies_under(roots, path_text(path))) {
      paths.push_back(path_text(path));
    }
  }
  return paths;
}

std::vector<std::string> stored_with_nan(const Reader& reader, const std::set<std::string>& paths) {
  std::vector<std::string> found;
  walk(reader.root(), [&](const Value& node, const KeyPath& path) {
    const auto* tensor = node.get_if<Tensor>();
    if (tensor != nullptr && paths.contains(path_text(path)) &&
        is_stored_with_nan(reader, *tensor)) {
      found.push_back(path_text(path));
    }
  });
  return found;
}

}  // namespace waypost
