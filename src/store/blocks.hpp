// A block is a file that holds one large value, and never changes while anybody can read it.
// A replaced block is kept as its key's spare and reused, since new pages cost more than the copy.
// A sweep removes the files that no key and no live writer uses.
#pragma once

#include <list>
#include <optional>

#include "store/log.hpp"
#include "store/segment.hpp"

namespace waypost::shm {

// A block that is being written. If it is never committed, a sweep removes it.
struct Draft {
  std::uint64_t id = 0;
  Claim claim;
  std::shared_ptr<Mapping> mapping;
};

// One thread at a time may use Blocks, except where a member says otherwise.
class Blocks {
 public:
  Blocks(const Home& home, const Control& control) : home_(home), control_(control) {}

  // Returns the key's spare, if that fits and nobody reads it.
  std::optional<Draft> reuse(const std::string& key, std::uint64_t size_bytes);
  // Any thread may call this, since it can take long. The draft still needs `attach`.
  Draft create(std::uint64_t size_bytes) const;
  // Maps a draft for writing.
  void attach(Draft& draft);

  // Maps a block for reading. Returns null if the block has been retired.
  std::shared_ptr<Mapping> pin(std::uint64_t id) const;
  // Removes or spares the blocks that a write has displaced. Any thread may call this.
  void retire(const Effects& effects) const;

  // Removes what killed or failed writers left.
  void sweep(Log& log, bool spares_too);
  // Sweeps often enough to bound those leftovers, and seldom enough to cost little per call.
  void sweep_now_and_then(Log& log);
  // Lets go of the mappings of blocks that are gone.
  void trim();
  void forget() { recent_.clear(); }

 private:
  // Mapping a block anew would cost as much as filling it.
  struct Recent {
    Descriptor file;
    std::uint64_t inode;
    std::shared_ptr<Mapping> mapping;
  };

  const Home& home_;
  const Control& control_;
  std::list<Recent> recent_;
  std::size_t calls_until_sweep_ = 0;
};

}  // namespace waypost::shm
