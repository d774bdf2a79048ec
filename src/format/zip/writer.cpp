#include "format/zip/writer.hpp"

#include <algorithm>
#include <cstring>

#include "format/zip/layout.hpp"
#include "io/crc32.hpp"
#include "io/source.hpp"

namespace waypost {
namespace {

std::uint64_t end_of(const ZipEntry& entry) {
  return entry.data_offset + entry.size + data_descriptor(entry).size();
}

// Gap i lies before the data of entry i. The last one takes in the digest and the directory.
class ZipFraming final : public Framing {
 public:
  ZipFraming(std::vector<ZipEntry> entries, LateContents first)
      : entries_(std::move(entries)), first_(std::move(first)) {}

  std::string head(std::span<const std::uint32_t> /*crcs*/) const override { return head_; }

  void write(std::uint64_t offset, std::span<std::byte> window,
             std::span<const std::uint32_t> crcs) override {
    const std::uint64_t end = offset + window.size();
    for (; next_ < entries_.size() && gap_offset() < end; ++next_) {
      if (gap_.empty()) {
        gap_ = make_gap(crcs);
      }
      const std::uint64_t first = std::max(gap_offset(), offset);
      const std::uint64_t gap_end = gap_offset() + gap_.size();
      std::memcpy(&window[first - offset], &gap_[first - gap_offset()],
                  std::min(gap_end, end) - first);
      if (gap_end > end) {
        return;
      }
      gap_.clear();
    }
  }

 private:
  std::uint64_t gap_offset() const {
    return next_ == 0 ? 0 : entries_[next_ - 1].data_offset + entries_[next_ - 1].size;
  }

  std::string make_gap(std::span<const std::uint32_t> crcs) {
    std::string gap;
    if (next_ > 0) {
      entries_[next_ - 1].crc = crcs[next_ - 1];
      gap = data_descriptor(entries_[next_ - 1]);
    }
    ZipEntry& entry = entries_[next_];
    gap += local_header(entry);
    if (next_ + 1 == entries_.size()) {
      amend_first();
      const std::string contents = digest(entries_);
      entry.crc = crc32(bytes_of(contents));
      gap += contents + data_descriptor(entry) + directory(entries_, end_of(entry));
    }
    return gap;
  }

  void amend_first() {
    if (!first_) {
      return;
    }
    ZipEntry& entry = entries_.front();
    const std::string contents = first_();
    if (const std::uint32_t crc = crc32(bytes_of(contents)); crc != entry.crc) {
      entry.crc = crc;
      head_ = local_header(entry) + contents + data_descriptor(entry);
    }
  }

  std::vector<ZipEntry> entries_;
  LateContents first_;
  std::string head_;
  std::size_t next_ = 0;
  std::string gap_;  // Gap `next_`, once made.
};

}  // namespace

Plan plan_zip(std::vector<ZipInput> inputs, LateContents first) {
  Plan plan;
  plan.parts.reserve(inputs.size());
  std::vector<ZipEntry> entries;
  entries.reserve(inputs.size() + 1);
  const auto add = [&](std::string name, std::uint64_t size) {
    ZipEntry& entry = entries.emplace_back(ZipEntry{std::move(name), size, plan.size});
    entry.data_offset = data_offset_of(entry);
    plan.size = end_of(entry);
    return entry.data_offset;
  };
  for (ZipInput& input : inputs) {
    const std::uint64_t size = input.contents.size_bytes();
    plan.parts.push_back({add(std::move(input.name), size), size, std::move(input.contents)});
  }
  add(std::string(kDigestEntry), kCrcTextBytes);
  plan.size += directory_bytes(entries);
  plan.framing = std::make_unique<ZipFraming>(std::move(entries), std::move(first));
  return plan;
}

}  // namespace waypost
