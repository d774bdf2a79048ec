// A Plan describes a file that is about to be written. Its parts are the tensors' bytes, each at
// its offset, and its framing is all the other bytes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "io/arrival.hpp"
#include "io/memory.hpp"
#include "waypost/value.hpp"

namespace waypost {

// A part puts the row-major values of `source` at `offset` in the file. A part whose source is not
// contiguous starts on a multiple of its item size.
struct Part {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  Tensor source;
  std::optional<DType> searched_as{};  // If set, its bytes are searched for NaN.
};

// A Framing writes the format's own bytes, between and around the parts.
class Framing {
 public:
  virtual ~Framing() = default;

  // Sets every byte of `window`, which lies at `offset` in the file, that belongs to no part.
  // Windows come one at a time and in order. `crcs` is final for each part that ends by the end
  // of the window.
  virtual void write(std::uint64_t offset, std::span<std::byte> window,
                     std::span<const std::uint32_t> crcs) = 0;

  // A format whose checksums come first returns the bytes to write over the start of the file, once
  // all else is written.
  virtual std::string head(std::span<const std::uint32_t> /*crcs*/) const { return {}; }
};

struct Plan {
  std::uint64_t size = 0;
  std::vector<Part> parts;  // In file order.
  std::unique_ptr<Framing> framing;
  // Is given the number of each searched part that holds NaN, once or more, before the framing is
  // given the window in which that part ends.
  std::function<void(std::size_t)> on_nan{};
};

// Asks for the bytes of a part from byte `from` on.
struct FeedRequest {
  const Part* part;
  std::uint64_t from;
  std::span<std::byte> into;
};

// Supplies the parts that the core cannot address, such as tensors on a device.
class Feeder {
 public:
  virtual ~Feeder() = default;

  // Called in file order, and only on the thread that started the save. Every request lies in
  // `buffer`, and is complete on return.
  virtual void feed(const std::shared_ptr<Buffer>& buffer,
                    std::span<const FeedRequest> requests) = 0;

  // Like `feed`, but the copies may go on after the call, and tell `arrival` how far they are.
  // If this throws, none is under way.
  virtual void start_feeding(const std::shared_ptr<Buffer>& buffer,
                             std::span<const FeedRequest> requests,
                             const std::shared_ptr<Arrival>& arrival) {
    feed(buffer, requests);
    arrival->finish();
  }

  // Memory of at least this size for a blocking save to pass through. A device keeps one pinned.
  virtual std::shared_ptr<Buffer> ring(std::uint64_t size_bytes) {
    return std::make_shared<Buffer>(size_bytes);
  }

  // Called by a blocking save once all is written. Throwing here still abandons the file.
  virtual void finish() {}
};

}  // namespace waypost
