// How several ranks commit one folder, through the file system alone. Each writes its member into
// the folder that rank 0 has made under a hidden name, and then a receipt. Rank 0 commits once it
// has all of them, and posts a verdict, for which the others wait.
#pragma once

#include <exception>

#include "catalog/transaction.hpp"
#include "format/dcp/member.hpp"
#include "format/nan_search.hpp"

namespace waypost {

struct Team {
  std::int64_t rank = 0;
  std::int64_t size = 1;
  Seconds timeout{600};  // For the others' receipts. A verdict gets twice as long.
};

// What rank 0 hands to every rank for one save.
struct Ticket {
  std::string attempt;
  std::string scratch;  // A name in the run's folder.
  Record record;

  static Ticket for_transaction(Transaction& transaction);
  static Ticket parse(std::string_view text);
  std::string text() const;
};

// Rank 0 leaves a fresh mark in the folder, and the others look for it in theirs. Throws UsageError
// if it does not show up.
std::string leave_mark(const Folder& folder);
void find_mark(const Folder& folder, const Team& team, const std::string& mark);

// What rank 0 tells the others of a save that is durable.
struct Committed {
  std::uint64_t size_bytes = 0;
  bool diverged = false;
};

// One rank's part in one save. `search` is that of the plan which `produce` carries out.
class RankCommit {
 public:
  RankCommit(Folder folder, Team team, Ticket ticket)
      : folder_(std::move(folder)), team_(team), ticket_(std::move(ticket)) {}

  const Record& record() const { return ticket_.record; }
  Authorship author() const { return {ticket_.attempt, team_.rank, team_.size}; }

  // For rank 0: writes its member, takes in the others', and adds the metadata. Throws the first
  // failure of any rank, or TimeoutError naming those that stay silent. Returns what the searches
  // of all ranks have found.
  std::vector<std::string> assemble(Transaction& transaction, const Producer& produce,
                                    const NanSearch& search) const;
  // For rank 0, once the commit is durable.
  void announce(const Committed& committed) const;

  // For the other ranks. Returns once rank 0 has committed the checkpoint.
  Committed deliver(const Producer& produce, const NanSearch& search);

  // Tells the other ranks, if it can, so that they need not wait.
  void give_up(const std::exception_ptr& failure) const noexcept;

 private:
  Path scratch() const { return folder_.path / ticket_.scratch; }
  std::vector<std::string> await_receipts(std::vector<std::string>& with_nan) const;
  std::optional<Committed> look_for_verdict() const;
  void post_receipt(int code, const std::string& text,
                    std::span<const std::string> with_nan = {}) const;
  void post_verdict(int code, const std::string& text) const;
  void withdraw() const noexcept;

  Folder folder_;
  Team team_;
  Ticket ticket_;
  bool written_ = false;  // From then on rank 0 may commit the member, so it must stay.
};

}  // namespace waypost
