// Carries out a Plan. The bytes that are checksummed are always the bytes that are written.
// Staging is the memory that a save is copied to: a buffer with the size and layout of the file.
#pragma once

#include "io/plan.hpp"
#include "io/sink.hpp"

namespace waypost {

// Copies each part that has a source to its own offset in `staging`, and lets go of the sources.
// `feeder` may be null if every source is in host memory. Its copies run beside the others, and may
// outlast the call, even one that throws. `arrival` hears of their end in every case.
void fill(Plan& plan, const std::shared_ptr<Buffer>& staging, Feeder* feeder,
          const std::shared_ptr<Arrival>& arrival);

// Checksums, frames and writes what `fill` has copied, each chunk as soon as it has arrived.
void write_staged(Plan& plan, const Buffer& staging, Arrival& arrival, Sink& sink);

// Does the work of `fill` and `write_staged` through a few small buffers, without staging.
void stream(Plan& plan, Sink& sink, Feeder* feeder);

// Writes the file to memory that nothing can damage, so its checksums may be left wrong.
void write_unchecked(Plan& plan, std::span<std::byte> file, Feeder* feeder);

}  // namespace waypost
