// A Python value on its way to a file.
#pragma once

#include <unordered_map>

#include "common.hpp"
#include "io/plan.hpp"
#include "value/cycle_guard.hpp"

namespace waypost::bindings {

// Refers to the tensors' memory, which Python keeps alive until the save call returns.
class Snapshot final : public Feeder {
 public:
  // `_codec/encode.py` describes the rows. `feed` copies the tensors that are not in host memory.
  Snapshot(const nb::bytes& pickle, const nb::list& rows, nb::object feed);

  const Value& root() const { return root_; }

  void feed(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests) override;

 private:
  Tensor to_tensor(const nb::tuple& row);

  CycleGuard cycles_;
  Value root_;
  nb::object feed_;
  std::unordered_map<std::size_t, std::shared_ptr<Storage>> remote_storages_;
  std::unordered_map<const Storage*, std::size_t> remote_numbers_;
};

}  // namespace waypost::bindings
