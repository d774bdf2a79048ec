// A Python value on its way to a file.
#pragma once

#include <unordered_map>

#include "common.hpp"
#include "io/plan.hpp"
#include "plain_values.hpp"
#include "run/save/late_copy.hpp"
#include "value/cycle_guard.hpp"

namespace waypost::bindings {

// Refers to the tensors' memory, which Python keeps alive until the save call returns.
class Snapshot final : public Feeder {
 public:
  // `_codec/encode.py` describes the rows. `devices` is the `DeviceTensors` that copies those
  // that are not in host memory.
  Snapshot(const nb::bytes& pickle, const nb::list& rows, nb::object devices);
  // Does without a pickle, if `value` is plain. `row_of` gives a tensor's row, or None.
  static std::unique_ptr<Snapshot> of_plain(nb::handle value, const TorchTypes& torch,
                                            nb::list& owners, nb::handle row_of,
                                            nb::object devices);

  const Value& root() const { return root_; }

  void feed(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests) override;
  void start_feeding(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests,
                     const std::shared_ptr<Arrival>& arrival) override;
  std::shared_ptr<Buffer> ring(std::uint64_t size_bytes) override;

  // Takes the number of a device's storage, and an offset in bytes, for each tensor that changed.
  std::string describe_breach(const std::set<std::pair<std::size_t, std::uint64_t>>& changed) const;

 private:
  explicit Snapshot(nb::object devices) : devices_(std::move(devices)) {}

  nb::list request_rows(const Buffer& buffer, std::span<const FeedRequest> requests) const;
  Tensor to_tensor(const nb::tuple& row);

  CycleGuard cycles_;
  Value root_;
  nb::object devices_;
  std::unordered_map<std::size_t, std::shared_ptr<Storage>> remote_storages_;
  std::unordered_map<const Storage*, std::size_t> remote_numbers_;
};

// The writer's thread may be the last to hold the copy, so Python must not be what owns it.
struct Overlapped {
  std::shared_ptr<LateCopy> copy;
};

}  // namespace waypost::bindings
