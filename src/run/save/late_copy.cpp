#include "run/save/late_copy.hpp"

#include <algorithm>
#include <climits>
#include <cstring>
#include <set>
#include <utility>

#include "io/guarded_copy.hpp"
#include "io/threads.hpp"
#include "run/save/outcome.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

constexpr std::size_t kLateShareBytes = 4U << 20U;

bool lies_before(LateCopy::Region a, LateCopy::Region b) {
  return a.data() != b.data() ? std::less<>()(a.data(), b.data()) : a.size() < b.size();
}

// The kernel cannot read some memory that a driver has mapped, though the process can.
bool can_be_guarded(std::span<const LateCopy::Region> regions) {
  std::vector<LateCopy::Region> firsts(regions.size());
  std::ranges::transform(regions, firsts.begin(), [](auto region) { return region.first(1); });
  std::vector<std::byte> bytes(firsts.size());
  return guarded_copy(bytes, firsts);
}

}  // namespace

std::string describe_breach(const Value& root, const std::function<bool(const Tensor&)>& changed) {
  std::vector<std::string> keys;
  walk(root, [&](const Value& node, const KeyPath& path) {
    if (const auto* tensor = node.get_if<Tensor>(); tensor != nullptr && changed(*tensor)) {
      keys.push_back(path_text(path));
    }
  });
  return compose(
      "{} changed during the background copy. With overlap=True, change or move an optimizer's "
      "parameters and state only in optimizer.step(), or after run.wait(); or leave overlap off",
      quote_some(keys));
}

LateCopy::LateCopy(std::vector<Region> offered) : offered_(std::move(offered)) {
  std::erase_if(offered_, [](Region region) { return region.size() < kLeastBytes; });
  std::sort(offered_.begin(), offered_.end(), lies_before);
}

// The first and the last lie at the ends.
std::array<LateCopy::Region, LateCopy::kSamples> LateCopy::sampled_parts(Region region) {
  std::array<Region, kSamples> parts;
  for (std::size_t i = 0; i < kSamples; ++i) {
    parts.at(i) = region.subspan((region.size() - kSampleBytes) * i / (kSamples - 1), kSampleBytes);
  }
  return parts;
}

LateCopy::Samples LateCopy::samples_of(Region region) {
  Samples samples{};
  std::byte* next = samples.data();
  for (const Region part : sampled_parts(region)) {
    std::memcpy(next, part.data(), kSampleBytes);
    next += kSampleBytes;
  }
  return samples;
}

void LateCopy::take(Plan& plan) {
  pieces_.reserve(offered_.size());
  const bool are_all_guarded = offered_.size() <= IOV_MAX && can_be_guarded(offered_);
  for (Part& part : plan.parts) {
    if (part.size < kLeastBytes || part.source.storage->data == nullptr ||
        !part.source.is_contiguous()) {
      continue;
    }
    const Region source(part.source.data(), part.size);
    if (std::binary_search(offered_.begin(), offered_.end(), source, lies_before) &&
        (are_all_guarded || can_be_guarded({&source, 1}))) {
      pieces_.push_back({source, part.offset, samples_of(source)});
      part.source = Tensor();
    }
  }
}

void LateCopy::run() {
  if (const auto staging = std::exchange(staging_, nullptr)) {
    const InterruptScope deaf([] {});  // Ctrl-C would cost the save, and gain only a moment.
    copy_pieces(staging->bytes());
    copied_ = true;
  }
}

// Guarded, since holding a tensor does not stop `resize_` or `share_memory_` freeing its memory.
bool LateCopy::copy_share(const Piece& piece, std::size_t from, std::span<std::byte> file) {
  const Region share =
      piece.source.subspan(from, std::min(kLateShareBytes, piece.source.size() - from));
  Samples now{};
  // The source shows a write that is under way, which may have torn the copy between samples.
  return guarded_copy(file.subspan(piece.offset + from, share.size()), std::array{share}) &&
         guarded_copy(now, sampled_parts(piece.source)) && now == piece.samples;
}

void LateCopy::copy_pieces(std::span<std::byte> file) {
  struct Share {
    Piece* piece;
    std::size_t from;
    bool tried = false;
    bool sound = false;
  };
  std::vector<Share> shares;
  for (Piece& piece : pieces_) {
    for (std::size_t from = 0; from < piece.source.size(); from += kLateShareBytes) {
      shares.push_back({&piece, from});
    }
  }
  for (const bool gently : {true, false}) {
    const std::size_t threads = gently ? (compute_threads() + 3) / 4 : compute_threads();
    parallel_for(shares.size(), threads, [&](std::size_t index, std::size_t /*worker*/) {
      Share& share = shares[index];
      if (!(gently && hurried_) && !std::exchange(share.tried, true)) {
        share.sound = copy_share(*share.piece, share.from, file);
      }
    });
    if (std::all_of(shares.begin(), shares.end(), [](const Share& each) { return each.tried; })) {
      break;
    }
  }
  for (const Share& share : shares) {
    share.piece->changed |= !share.sound;
  }
  for (Piece& piece : pieces_) {  // The copy shows a write that has been undone since.
    piece.changed |= samples_of(file.subspan(piece.offset, piece.source.size())) != piece.samples;
  }
}

LateCopy::Starts LateCopy::finish(const Starts& changed, const Value& root) {
  const std::lock_guard lock(mutex_);
  Starts culprits;
  if (std::exchange(done_, true)) {
    return culprits;
  }
  finished_.notify_all();  // Heard once the lock is free, even if what follows throws.
  staging_.reset();
  if (!copied_) {
    return culprits;
  }
  for (const Piece& piece : pieces_) {
    const std::byte* start = piece.source.data();
    if (piece.changed || std::find(changed.begin(), changed.end(), start) != changed.end()) {
      culprits.push_back(start);
    }
  }
  const std::set<const std::byte*> starts(culprits.begin(), culprits.end());
  const auto is_culprit = [&](const Tensor& tensor) {
    return tensor.storage->data != nullptr && starts.contains(tensor.data());
  };
  problem_ = culprits.empty() ? "" : describe_breach(root, is_culprit);
  return culprits;
}

void LateCopy::await_end() {
  std::unique_lock lock(mutex_);
  // An interpreter that exits stops its threads, and the owner's may be one of them.
  wait_until(finished_, lock, [&] { return done_ || detail::is_exiting(); });
}

void LateCopy::require_whole(const std::string& label) {
  const std::lock_guard lock(mutex_);
  if (!done_ || !problem_.empty()) {
    fail<UsageError>("{} was not saved: {}", label,
                     done_ ? problem_ : "the process exited during its background copy");
  }
}

}  // namespace waypost
