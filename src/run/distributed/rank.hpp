// One process's part in a run that several save together. This class sends nothing: for each of its
// three exchanges, the caller broadcasts a text from rank 0.
//
//   Opening   1. Rank 0 opens its Engine, and calls `invite`.
//             2. Only then does every other rank open its Engine, and pass the text to `join`. A
//                network file system would remember that the folder was missing.
//   A save    1. Rank 0 calls `begin`.            2. Every rank passes the text to `save`.
//   A resume  1. Rank 0 resumes its Engine, and calls `export_position`.
//             2. Every other rank passes the text to `import_position`.
#pragma once

#include "run/distributed/rank_commit.hpp"
#include "run/engine.hpp"

namespace waypost {

// For one thread at a time. The engine must outlive it, and is the folder's writer on rank 0 alone.
class Rank {
 public:
  Rank(Engine& engine, Team team) : engine_(engine), team_(team) {}

  std::string invite();
  // Throws UsageError if this rank's folder is not the one that rank 0 opened.
  void join(const std::string& invitation);

  std::string begin(std::int64_t step, const Metrics& metrics, bool pin);
  Pending<Checkpoint> save(std::string_view ticket, const RankShare& share, Feeder* feeder,
                           bool wait, bool ranks_differ = false,
                           std::shared_ptr<LateCopy> late = nullptr);
  // Removes what `begin` made, if no `save` has followed.
  void abandon() { begun_.reset(); }

  // Makes this rank stop too, after any rank has had a signal.
  void stop() { engine_.stop(); }

  std::string export_position();
  void import_position(const std::string& text);

 private:
  Engine& engine_;
  const Team team_;
  std::shared_ptr<Transaction> begun_;
};

}  // namespace waypost
