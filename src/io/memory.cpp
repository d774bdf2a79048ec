#include "io/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <new>
#include <string>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace waypost {
namespace {

constexpr std::size_t kLineBytes = 64;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14; older headers lack it.

constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1.

std::uintptr_t address_of(const std::byte* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// Covers every page that `memory` touches.
void advise(std::span<std::byte> memory, int advice) {
  static const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t lead = address_of(memory.data()) % page;
  ::madvise(memory.data() - lead, memory.size() + lead, advice);
}

// These take whole lines, and `to` starts on one.
#if defined(__x86_64__)
__attribute__((target("avx2"))) void stream_lines_avx2(std::byte* to, const std::byte* from,
                                                       std::size_t size) {
  for (std::size_t at = 0; at < size; at += kLineBytes) {
    const auto* source = reinterpret_cast<const __m256i*>(from + at);
    auto* target = reinterpret_cast<__m256i*>(to + at);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(target, low);
    _mm256_stream_si256(target + 1, high);
  }
}

void stream_lines_sse2(std::byte* to, const std::byte* from, std::size_t size) {
  for (std::size_t at = 0; at < size; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
}

void stream_lines(std::byte* to, const std::byte* from, std::size_t size) {
  static const auto chosen = __builtin_cpu_supports("avx2") ? stream_lines_avx2 : stream_lines_sse2;
  chosen(to, from, size);
  _mm_sfence();  // Streaming stores are not ordered by the locks that publish them.
}
#else
// Arm cores notice a run of full-line writes and stream it by themselves.
void stream_lines(std::byte* to, const std::byte* from, std::size_t size) {
  std::memcpy(to, from, size);
}
#endif

}  // namespace

Buffer::Buffer(std::uint64_t size_bytes) {
  const bool huge = size_bytes >= kHugePageBytes;
  const std::uint64_t length = size_bytes + (huge ? kHugePageBytes : 1);
  void* start = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    throw std::bad_alloc();
  }
  mapping_ = {static_cast<std::byte*>(start), length};
  const std::uintptr_t address = address_of(mapping_.data());
  bytes_ = mapping_.subspan(huge ? round_up(address, kHugePageBytes) - address : 0, size_bytes);
  advise(mapping_, MADV_DONTFORK);
  if (huge) {
    advise_huge_pages(bytes_);
  }
}

Buffer::~Buffer() { ::munmap(mapping_.data(), mapping_.size()); }

void advise_huge_pages(std::span<std::byte> memory) { advise(memory, MADV_HUGEPAGE); }

void collapse_around(std::byte* at) {
  // Collapsing ignores this setting, and an administrator who chose it had a reason.
  static const bool welcome = [] {
    std::string setting;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
    return !setting.empty() && setting.find("[never]") == std::string::npos;
  }();
  std::byte* start = at - address_of(at) % kHugePageBytes;
  std::array<unsigned char, kHugePageBytes / 4096> present{};
  // Where the pages are there already, there are no faults to save.
  if (welcome && ::mincore(start, kHugePageBytes, present.data()) == 0 &&
      std::count(present.begin(), present.end(), 1) < std::ssize(present) / 4) {
    ::madvise(start, kHugePageBytes, kCollapse);
  }
}

void populate(std::span<std::byte> memory) { advise(memory, kPopulateWrite); }

void streaming_copy(std::span<std::byte> into, const std::byte* from) {
  constexpr std::size_t kWorthStreaming = 4096;
  if (into.size() < kWorthStreaming) {
    std::memcpy(into.data(), from, into.size());
    return;
  }
  const std::size_t head = round_up(address_of(into.data()), kLineBytes) - address_of(into.data());
  const std::size_t body = (into.size() - head) / kLineBytes * kLineBytes;
  std::memcpy(into.data(), from, head);
  stream_lines(into.data() + head, from + head, body);
  std::memcpy(into.data() + head + body, from + head + body, into.size() - head - body);
}

}  // namespace waypost
