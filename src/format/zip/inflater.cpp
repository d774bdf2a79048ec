#include "format/zip/inflater.hpp"

#include <algorithm>
#include <new>

namespace waypost {

Inflater::Inflater(const Source& source, std::uint64_t offset, std::uint64_t stored_size)
    : source_(source), offset_(offset), remaining_(stored_size) {
  if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) {  // Negative: no zlib header.
    throw std::bad_alloc();
  }
}

Inflater::~Inflater() { inflateEnd(&stream_); }

bool Inflater::read(std::span<std::byte> into) {
  constexpr std::uint64_t kInputBytes = 256U << 10U;
  stream_.next_out = reinterpret_cast<Bytef*>(into.data());
  stream_.avail_out = static_cast<uInt>(into.size());
  while (stream_.avail_out > 0) {
    if (stream_.avail_in == 0) {
      input_ = source_.read_string(offset_, std::min(remaining_, kInputBytes));
      offset_ += input_.size();
      remaining_ -= input_.size();
      stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
      stream_.avail_in = static_cast<uInt>(input_.size());
    }
    if (inflate(&stream_, Z_NO_FLUSH) != Z_OK) {
      break;
    }
  }
  return stream_.avail_out == 0;
}

}  // namespace waypost
