// A lazy tensor is worked out from tensors in files, which are its terms, only as it is written or
// loaded. A recipe says how to make one storage.
#pragma once

#include <map>

#include "io/plan.hpp"
#include "ops/views.hpp"

namespace waypost {

struct Term {
  Input* input;
  Tensor tensor;
};

// Supplies the storages that it has made, and those of its first input as they are.
class LazyTensors final : public Feeder {
 public:
  // The inputs outlive this object.
  explicit LazyTensors(std::vector<Input*> inputs) : inputs_(std::move(inputs)) {}

  // Makes the mean of the terms, which have one shape and dtype. The mean has `dtype`, no sign
  // flags, and the first term's other properties. Tensors that share a storage in every input share
  // one here.
  Tensor mean(std::vector<Term> terms, DType dtype);

  ExpansionBudget budget() const;

  void feed(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests) override;
  // Checks the inputs. Throws DamagedError.
  void finish() override;

  // Reads whole storages into memory, and finishes.
  void read_into(std::span<const Destination> destinations);

 private:
  struct Recipe {
    std::shared_ptr<Storage> storage;
    DType dtype;
    std::vector<Term> terms;
    bool aligned;  // Item i comes from item i of each term's storage; else from its element i.
  };

  void produce(const Tensor& view, std::uint64_t first, std::span<std::byte> into);
  template <class Sum>
  void combine(const std::vector<Term>& terms, DType dtype, std::uint64_t first,
               std::span<std::byte> into, std::vector<Sum>& sums);

  std::vector<Input*> inputs_;
  std::map<std::pair<DType, std::vector<ViewKey>>, std::shared_ptr<Storage>> made_;
  std::unordered_map<const Storage*, Recipe> recipes_;
  std::vector<std::byte> batch_;
  std::vector<double> sums_;
  std::vector<long double> long_sums_;
};

}  // namespace waypost
