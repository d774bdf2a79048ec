// Finds the trained tensors that hold NaN, as their bytes are checksummed on the way to a file.
//
// Every floating tensor is searched, and only one that holds NaN is ever named and looked up. So
// the thread that starts a save does little more than walk its tree.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "format/reader.hpp"
#include "io/plan.hpp"

namespace waypost {

// For one plan. It refers to no tensor's memory.
class NanSearch {
 public:
  // `trained` is as in Document.
  explicit NanSearch(std::vector<std::string> trained) : trained_(std::move(trained)) {}

  // `root` holds the tensors of the plan, which must not be carried out once this object is gone.
  void attach(Plan& plan, const Value& root);
  // Their dotted paths, in the order of the tree. Call it once the parts are checksummed.
  std::vector<std::string> found() const;
  // Whether those are several, and most of the trained tensors. Nobody does that on purpose.
  bool is_widespread() const;

 private:
  // Where a tensor starts: at an address, or at an offset in a storage that is not on the host.
  using Start = std::pair<const void*, std::int64_t>;
  struct Node {
    std::size_t depth;
    Value key;
    Start start;  // Null unless it is a floating tensor.
  };

  static Start start_of(const Tensor& tensor);
  // The paths of the trained floating tensors: all of them, or those that hold NaN.
  std::vector<std::string> trained_tensors(bool only_with_nan) const;

  std::vector<std::string> trained_;
  std::vector<Node> nodes_;  // Parents first.
  std::vector<Start> part_starts_;
  std::set<Start> with_nan_;
};

// Those of `paths` at which a stored tensor holds NaN. Reads only those tensors, piece by piece.
std::vector<std::string> stored_with_nan(const Reader& reader, const std::set<std::string>& paths);

}  // namespace waypost
