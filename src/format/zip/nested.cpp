#include "format/zip/nested.hpp"

#include <algorithm>

#include "io/crc32.hpp"

namespace waypost {
namespace {

// Where a nested file, or one of its parts, lies in the outer file.
struct Stretch {
  std::uint64_t start;
  std::uint64_t end;
};

struct Nest {
  Stretch place;
  std::size_t first_part;
  std::vector<Stretch> parts;
  std::unique_ptr<Framing> framing;
};

class NestedFraming final : public Framing {
 public:
  NestedFraming(std::unique_ptr<Framing> outer, std::size_t inputs, std::vector<Nest> nests)
      : outer_(std::move(outer)),
        inputs_(inputs),
        nests_(std::move(nests)),
        record_crcs_(inputs + nests_.size()) {}

  void write(std::uint64_t offset, std::span<std::byte> window,
             std::span<const std::uint32_t> crcs) override {
    const std::uint64_t end = offset + window.size();
    std::copy_n(crcs.begin(), inputs_, record_crcs_.begin());
    for (; next_ < nests_.size() && nests_[next_].place.start < end; ++next_, part_ = 0) {
      const Nest& nest = nests_[next_];
      const Stretch seen{std::max(offset, nest.place.start), std::min(end, nest.place.end)};
      const auto bytes = window.subspan(seen.start - offset, seen.end - seen.start);
      const auto own_crcs = crcs.subspan(nest.first_part, nest.parts.size());
      nest.framing->write(seen.start - nest.place.start, bytes, own_crcs);
      extend_crc(nest, seen, bytes, own_crcs);
      if (nest.place.end > end) {
        break;
      }
    }
    outer_->write(offset, window, record_crcs_);
  }

 private:
  // Reads only the framing; the parts have been checksummed.
  void extend_crc(const Nest& nest, Stretch seen, std::span<const std::byte> bytes,
                  std::span<const std::uint32_t> crcs) {
    std::uint32_t& crc = record_crcs_[inputs_ + next_];
    for (std::uint64_t at = seen.start;; ++part_) {
      const bool more = part_ < nest.parts.size();
      const std::uint64_t gap_end = more ? std::min(nest.parts[part_].start, seen.end) : seen.end;
      if (at < gap_end) {
        crc = crc32(bytes.subspan(at - seen.start, gap_end - at), crc);
      }
      if (!more || nest.parts[part_].end > seen.end) {
        return;
      }
      at = nest.parts[part_].end;
      crc = join_crc32(crc, crcs[part_], at - nest.parts[part_].start);
    }
  }

  std::unique_ptr<Framing> outer_;
  std::size_t inputs_;
  std::vector<Nest> nests_;
  std::vector<std::uint32_t> record_crcs_;
  std::size_t next_ = 0;  // The first nest that is unfinished,
  std::size_t part_ = 0;  // and its first part that its checksum lacks.
};

}  // namespace

Plan plan_nested_zip(std::vector<ZipInput> inputs, std::vector<NestedFile> files) {
  const std::size_t plain = inputs.size();
  for (NestedFile& file : files) {
    const auto size = static_cast<std::int64_t>(file.plan.size);
    inputs.push_back({std::move(file.name), Tensor::view(nullptr, DType::UInt8, {size})});
  }
  Plan plan = plan_zip(std::move(inputs));
  const std::vector<Part> records = std::exchange(plan.parts, {});
  plan.parts.assign(records.begin(), records.begin() + static_cast<std::ptrdiff_t>(plain));
  std::vector<Nest> nests;
  nests.reserve(files.size());
  for (std::size_t i = 0; i < files.size(); ++i) {
    Plan& inner = files[i].plan;
    const std::uint64_t start = records[plain + i].offset;
    Nest& nest = nests.emplace_back(
        Nest{{start, start + inner.size}, plan.parts.size(), {}, std::move(inner.framing)});
    for (Part& part : inner.parts) {
      part.offset += start;
      nest.parts.push_back({part.offset, part.offset + part.size});
      plan.parts.push_back(std::move(part));
    }
  }
  plan.framing = std::make_unique<NestedFraming>(std::move(plan.framing), plain, std::move(nests));
  return plan;
}

}  // namespace waypost
