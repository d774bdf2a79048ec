// The log orders all writes without a lock. A writer puts its record, which holds the commands of
// one write, in space of its own and then swaps the head to that record. So a process that dies or
// stops at any point blocks nobody. When a log is full, any writer starts the next one with a
// snapshot of the table.
#pragma once

#include <vector>

#include "store/control.hpp"
#include "store/table.hpp"

namespace waypost::shm {

// One thread at a time may use a Log.
class Log {
 public:
  Log(const Home& home, const Control& control) : home_(home), control_(control) {}

  // Gives a new store its first log.
  void start() { replace(0); }

  // The table includes every write that has returned, in any process.
  const Table& current();
  // This is the position of the table that `current` last gave.
  Position position() const { return applied_; }

  // `erasing` commands may use a reserve, so that a store can be emptied when memory is full.
  // Throws IoError with nothing changed.
  Effects commit(const Commands& commands, bool erasing);

  // Lets go of the memory.
  void forget();

  static std::string file_name(std::uint32_t id);

 private:
  bool switch_to(std::uint32_t id);
  Effects replay_to(Position target);
  // Returns the offset of the reserved space, or 0 if there is no room.
  std::uint64_t reserve(std::uint64_t size_bytes, bool erasing) const;
  void shrink_after(const Effects& effects);
  void replace(std::uint64_t wanted_bytes);

  const Home& home_;
  const Control& control_;
  std::shared_ptr<Mapping> mapping_;
  Position applied_;
  Table table_;
  std::vector<std::uint32_t> unapplied_;
};

}  // namespace waypost::shm
