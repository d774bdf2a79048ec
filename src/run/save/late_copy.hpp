// The part of a snapshot that is copied after the save call has returned, while training goes on.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "io/plan.hpp"

namespace waypost {

// Names the tensors under `root` that were changed while they were being copied, and the remedy.
std::string describe_breach(const Value& root, const std::function<bool(const Tensor&)>& changed);

// The owner offers memory that is to stay alive and unchanged, and passes this to one save. Once
// that call has ended, in any way, it calls `run` and then `finish`, on one thread at a time. The
// save writes nothing until then, and fails if the memory is found to have changed or gone.
class LateCopy {
 public:
  using Region = std::span<const std::byte>;
  using Starts = std::vector<const std::byte*>;

  // Smaller tensors cost less to copy at once than to watch.
  static constexpr std::uint64_t kLeastBytes = 64U << 10U;

  explicit LateCopy(std::vector<Region> offered);

  // Leaves most cores to the training, and cannot be interrupted. Does nothing the second time,
  // or if the save failed or was not staged.
  void run();
  // Someone is waiting, so `run` may use every core. For any thread, at any time.
  void hurry() { hurried_ = true; }
  // `changed` has the start of each region that the owner knows was written to before `run` ended.
  // `root` is what is being saved, and gives them their names. Returns all that fail the save.
  // Only the first call counts.
  Starts finish(const Starts& changed, const Value& root);

  // The rest is for the writer.

  // Takes over the parts that are exactly an offered region, and samples them.
  void take(Plan& plan);
  // The save is going ahead, and `staging` is this copy's to write until `await_end` returns.
  void aim(std::shared_ptr<Buffer> staging) { staging_ = std::move(staging); }
  // Waits for `finish`.
  void await_end();
  // After that, throws UsageError unless the copy is whole, and nothing changed.
  void require_whole(const std::string& label);

 private:
  // Each sample costs the caller a cache miss. They see writes to all or much of a tensor.
  static constexpr std::size_t kSamples = 16;
  static constexpr std::size_t kSampleBytes = 64;
  using Samples = std::array<std::byte, kSamples * kSampleBytes>;

  struct Piece {
    Region source;
    std::uint64_t offset;  // In the file.
    Samples samples;
    bool changed = false;
  };

  static std::array<Region, kSamples> sampled_parts(Region region);
  static Samples samples_of(Region region);
  // False if the source has changed or gone.
  static bool copy_share(const Piece& piece, std::size_t from, std::span<std::byte> file);
  void copy_pieces(std::span<std::byte> file);

  std::vector<Region> offered_;  // By address.
  std::vector<Piece> pieces_;
  std::shared_ptr<Buffer> staging_;
  std::atomic<bool> hurried_ = false;
  bool copied_ = false;

  std::mutex mutex_;
  std::condition_variable finished_;
  bool done_ = false;
  std::string problem_ = "its background copy was cut short";
};

}  // namespace waypost
