// The control page is the one part of a store that changes in place. It holds the head of the log,
// the counters that give out ids, and the bells.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "store/home.hpp"
#include "store/mapping.hpp"
#include "waypost/pending.hpp"

namespace waypost::shm {

// A record in a log.
struct alignas(8) Position {
  std::uint32_t log = 0;
  std::uint32_t word = 0;  // The offset, in units of 8 bytes. No record is at 0.

  bool operator==(const Position&) const = default;
};

// A bell wakes the processes that wait for some keys. Bit 0 of its state says that one is waiting.
class Bell {
 public:
  // Call this, then check the condition, then sleep.
  std::uint32_t listen() { return state_.fetch_or(1) | 1U; }
  // Returns at a ring since `listen`, after `timeout`, or early. False if a signal came.
  bool sleep(std::uint32_t heard, Seconds timeout);
  void ring();

 private:
  std::atomic<std::uint32_t> state_;
};

class Control {
 public:
  static void create(const Home& home);
  explicit Control(const Home& home);

  // The head is the position of the newest record. Swapping the head commits a write.
  std::atomic<Position>& head() const;
  std::uint32_t new_log_id() const;
  std::uint64_t new_block_id() const;  // Never 0, and never given twice.
  Bell& bell(std::string_view key) const;
  void ring_all() const;

 private:
  std::shared_ptr<Mapping> page_;
};

// The hash of a key is the same in every process.
std::uint64_t hash_key(std::string_view key);

}  // namespace waypost::shm
