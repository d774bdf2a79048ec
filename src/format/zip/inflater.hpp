// Reads a deflated record from start to end, in bounded memory.
#pragma once

#include <zlib.h>

#include <span>
#include <string>

#include "io/source.hpp"

namespace waypost {

class Inflater {
 public:
  Inflater(const Source& source, std::uint64_t offset, std::uint64_t stored_size);
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater();

  // Fills `into`, which is under 4 GiB, with the next bytes. False if the stream is malformed or
  // ends first.
  bool read(std::span<std::byte> into);

 private:
  const Source& source_;
  std::uint64_t offset_;
  std::uint64_t remaining_;
  std::string input_;
  z_stream stream_{};
};

}  // namespace waypost
