// Plays a story on a simulated disk, and breaks it off at every call in every way.
#pragma once

#include <unordered_set>

#include "hooked_file_system.hpp"
#include "simulated_disk.hpp"
#include "story.hpp"

namespace waypost {

// Members throw BrokenPromise, which says at which call, and what the disk held.
class Explorer {
 public:
  // Makes the product misbehave, by way of the file system that each process is given.
  // `action` follows the one that is under way.
  using Sabotage =
      std::function<void(HookedFileSystem& fs, SimulatedDisk& disk, const Action* const& action)>;

  // With `seeds`, each power cut is also tried with that many random outcomes.
  Explorer(const Story& story, int seeds);

  // With a `stride` above 1, these take only one in so many calls. A `cut_stride` does the same for
  // the cuts that follow another fault.

  // Kills the process, and cuts the power, before each call and after the last.
  void cut_every_call(std::size_t stride = 1);
  // After each of those kills, plays each sequel, and cuts that off at each call.
  void cut_every_sequel(std::size_t stride = 1);
  // Fails each call, carries on in the same process, and cuts that off too.
  void fail_every_call(std::size_t stride, std::size_t cut_stride);
  // Plays it with every read and write interrupted once, and then cut short.
  void interrupt_every_transfer(std::size_t cut_stride);

  Sabotage sabotage;
  bool checks = true;  // Off to see only which calls are made.

  struct Counts {
    int cuts = 0;  // Calls before which the process was killed, and the power was cut.
    int failures = 0;
    int interruptions = 0;
    int images = 0;  // What the disk could hold afterwards. A state that recurs is cut only once.
    int disks = 0;   // The images that differed from all before them, and so were recovered.
  } counts;

 private:
  // The world as it was before one or more calls, between which nothing changed.
  struct Moment {
    SimulatedDisk disk;
    Ledger ledger;
    std::string story;
    int calls = 1;
  };
  struct Fault;
  struct Take {
    std::vector<Moment> moments;
    std::vector<std::string> calls;
  };

  Take play(const Moment& start, const Script& script, const Fault& fault) const;
  void cut(const Moment& moment, int seeds);
  void cut_some(const std::vector<Moment>& moments, std::size_t stride, int seeds);
  void check(const SimulatedDisk& disk, const Moment& moment, const std::string& how);

  const Story& story_;
  const int seeds_;
  std::optional<Moment> start_;
  std::unordered_set<std::string> cut_before_;
  std::unordered_set<std::string> sound_;
};

}  // namespace waypost
