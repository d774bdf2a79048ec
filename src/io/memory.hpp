// Large buffers, and the fastest ways to fill them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace waypost {

inline constexpr std::uint64_t kHugePageBytes = 2U << 20U;

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Page-aligned memory on huge pages where the kernel allows. Forked children do not get it, so
// a data worker causes no copy-on-write faults here. Throws std::bad_alloc.
class Buffer {
 public:
  explicit Buffer(std::uint64_t size_bytes);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;
};

// Asks for huge pages under memory that is about to be written for the first time.
void advise_huge_pages(std::span<std::byte> memory);

// An allocator writes a header just before each block, and that one small page keeps the kernel
// from using a huge page there. This asks for one regardless, keeping the contents. Only a hint.
void collapse_around(std::byte* at);

// Takes the page faults of `memory` in one call, keeping its contents. Only a hint.
void populate(std::span<std::byte> memory);

// Copies past the processor's caches, which is faster for bytes that are not read again soon.
void streaming_copy(std::span<std::byte> into, const std::byte* from);

}  // namespace waypost
