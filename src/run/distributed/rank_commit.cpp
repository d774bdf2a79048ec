#include "run/distributed/rank_commit.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <set>
#include <thread>

#include "catalog/state/codec.hpp"
#include "io/process.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Verdicts are written in place, so that even a full disk can be reported. The mark comes last.
constexpr std::uint64_t kVerdictSlots = 16;
constexpr std::size_t kVerdictBytes = 1024;
// How long a network file system may take to show what another machine did.
constexpr Seconds kVisibleWithin{5};

constexpr std::string_view kDivergedMark = " diverged";

// A code is 0 for success, an errno value, or one of these.
constexpr int kTimedOut = -1;
constexpr int kOtherFailure = -2;

// A receipt or a verdict.
struct Notice {
  int code = 0;
  std::string text;
};

Path verdicts_path(const Folder& folder) { return folder.state() / "verdicts"; }
std::string receipt_name(std::int64_t rank) { return compose(".receipt-{}", rank); }

std::string notice_line(const std::string& attempt, int code, const std::string& text) {
  std::string body = compose("{} {} {}", attempt, code, printable(text));
  body.resize(kVerdictBytes - checksummed_line("").size(), ' ');
  return checksummed_line(body);
}

// Nothing for one that is torn, or is of another attempt.
std::optional<Notice> notice_in(std::string_view line, const std::string& attempt) {
  std::string_view body = checked_json(line);
  if (!body.starts_with(attempt + " ")) {
    return std::nullopt;
  }
  body.remove_prefix(attempt.size() + 1);
  Notice notice;
  std::from_chars(body.data(), body.data() + body.size(), notice.code);
  notice.text = body.substr(body.find(' ') + 1);
  notice.text.erase(notice.text.find_last_not_of(' ') + 1);
  return notice;
}

void write_slot(const Folder& folder, std::uint64_t slot, const std::string& line) {
  folder.check_identity();
  const auto file = folder.fs.open(verdicts_path(folder), OpenMode::Update);
  write_all(*file, slot * kVerdictBytes, bytes_of(line), Cache::Use);
}

// Opens the file anew, which is what makes a network file system look again.
std::optional<Notice> read_slot(const Folder& folder, std::uint64_t slot,
                                const std::string& attempt) {
  const std::string all = read_file(folder.fs, verdicts_path(folder)).value_or("");
  return notice_in(
      std::string_view(all).substr(std::min(all.size(), slot * kVerdictBytes), kVerdictBytes),
      attempt);
}

// False if the time ran out.
template <class Ready>
bool poll_until(Seconds timeout, const Ready& ready) {
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited >= timeout) {
      return false;
    }
    std::this_thread::sleep_for(std::clamp(waited / 50, Seconds(0.001), Seconds(0.1)));
    poll_interrupt();
  }
  return true;
}

Notice notice_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const IoError& error) {
    return {error.code(), error.action()};
  } catch (const TimeoutError& error) {
    return {kTimedOut, error.what()};
  } catch (const Error& error) {
    return {kOtherFailure, error.what()};
  } catch (...) {
    return {kOtherFailure, "it was interrupted, or ran out of memory"};
  }
}

[[noreturn]] void throw_notice(const Notice& notice, std::int64_t from, const Path& path,
                               std::int64_t step) {
  // A verdict may already tell of another rank.
  if (notice.code > 0) {
    throw IoError(
        notice.code, path,
        notice.text.starts_with("rank ") ? notice.text : compose("rank {} {}", from, notice.text));
  }
  if (notice.code == kTimedOut) {
    throw TimeoutError(notice.text);
  }
  const std::string lead = compose("step {} was not saved", step);
  throw Error(notice.text.starts_with(lead)
                  ? notice.text
                  : compose("{}, as rank {} failed: {}", lead, from, notice.text));
}

std::string fingerprint(const Member& member) {
  return compose("{} {}", member.size, member.checksum);
}

std::string ranks_text(const std::set<std::int64_t>& ranks) {
  constexpr std::size_t kMostNamed = 8;
  std::string text;
  std::size_t named = 0;
  for (auto rank = ranks.begin(); rank != ranks.end() && named < kMostNamed; ++rank, ++named) {
    text += compose("{}rank {}", named == 0 ? "" : ", ", *rank);
  }
  return named < ranks.size() ? compose("{} and {} more", text, ranks.size() - named) : text;
}

}  // namespace

Ticket Ticket::for_transaction(Transaction& transaction) {
  const Path scratch = transaction.scratch_path_of(kDcpMetadataName).parent_path();
  return {random_id(), scratch.filename(), transaction.record()};
}

std::string Ticket::text() const { return attempt + scratch + "/" + encode(record); }

Ticket Ticket::parse(std::string_view text) {
  const std::size_t slash = text.find('/', kAttemptBytes);
  auto record = slash == text.npos ? std::nullopt : decode_record(text.substr(slash + 1));
  if (!record) {
    throw UsageError("rank 0 sent no ticket; do all ranks run the same version of Waypost?");
  }
  return {std::string(text.substr(0, kAttemptBytes)),
          std::string(text.substr(kAttemptBytes, slash - kAttemptBytes)), std::move(*record)};
}

std::string leave_mark(const Folder& folder) {
  const auto info = folder.fs.stat(verdicts_path(folder), Links::Resolve);
  if (!info || info->size < kVerdictSlots * kVerdictBytes) {
    write_slot(folder, 0, std::string(kVerdictSlots * kVerdictBytes, '\n'));
  }
  std::string mark = random_id();
  write_slot(folder, kVerdictSlots, notice_line(mark, 0, ""));
  return mark;
}

void find_mark(const Folder& folder, const Team& team, const std::string& mark) {
  const auto is_there = [&] {
    folder.fs.revalidate(verdicts_path(folder));
    return read_slot(folder, kVerdictSlots, mark).has_value();
  };
  if (!poll_until(std::min(team.timeout / 2, kVisibleWithin), is_there)) {
    fail<UsageError>(
        "{} is not the folder that rank 0 opened; give all ranks one folder, on a file system that "
        "they share",
        quote_path(folder.path));
  }
}

// The notice is followed by the paths of the tensors that hold NaN, each ended by a zero.
void RankCommit::post_receipt(int code, const std::string& text,
                              std::span<const std::string> with_nan) const {
  std::string contents = notice_line(ticket_.attempt, code, text);
  for (const std::string& path : with_nan) {
    contents += path + '\0';
  }
  const Path receipt = scratch() / receipt_name(team_.rank);
  const ScratchGuard draft(folder_.fs, scratch_path(receipt, Scratch::Catalog));
  // It needs no sync: a crash before the commit loses the whole attempt.
  write_all(*folder_.fs.open(draft.path(), OpenMode::Create), 0, bytes_of(contents), Cache::Use);
  folder_.fs.rename(draft.path(), receipt, Overwrite::No);
}

void RankCommit::post_verdict(int code, const std::string& text) const {
  write_slot(folder_, record().commit % kVerdictSlots, notice_line(ticket_.attempt, code, text));
}

std::vector<std::string> RankCommit::await_receipts(std::vector<std::string>& with_nan) const {
  std::vector<std::string> receipts(static_cast<std::size_t>(team_.size));
  std::set<std::int64_t> silent;
  for (std::int64_t rank = 1; rank < team_.size; ++rank) {
    silent.insert(rank);
  }
  // A receipt is opened only once it is listed, since its absence would be remembered.
  const auto has_reported = [&](std::int64_t rank) {
    folder_.fs.revalidate(scratch() / receipt_name(rank));
    const std::string contents = read_file(folder_.fs, scratch() / receipt_name(rank)).value_or("");
    const auto notice =
        notice_in(std::string_view(contents).substr(0, kVerdictBytes), ticket_.attempt);
    for (std::size_t at = kVerdictBytes; notice && at < contents.size();
         at += with_nan.back().size() + 1) {
      with_nan.emplace_back(contents.c_str() + at);
    }
    if (notice && notice->code != 0) {
      throw_notice(*notice, rank, scratch(), record().step);
    }
    receipts[static_cast<std::size_t>(rank)] = notice ? notice->text : "";
    return notice.has_value();
  };
  const bool complete = poll_until(team_.timeout, [&] {
    folder_.fs.touch(scratch());
    const std::vector<std::string> listed = folder_.fs.list(scratch());
    const std::set<std::string> names(listed.begin(), listed.end());
    std::erase_if(silent, [&](std::int64_t rank) {
      return names.contains(receipt_name(rank)) && has_reported(rank);
    });
    return silent.empty();
  });
  if (!complete) {
    fail<TimeoutError>(
        "step {} was not saved: {} wrote no receipt within {:g} s; if that rank is only slow, "
        "raise timeout",
        record().step, ranks_text(silent), team_.timeout.count());
  }
  return receipts;
}

std::vector<std::string> RankCommit::assemble(Transaction& transaction, const Producer& produce,
                                              const NanSearch& search) const {
  transaction.write(dcp_member_name(0), produce);
  std::vector<std::string> with_nan = search.found();
  const std::vector<std::string> receipts = await_receipts(with_nan);
  std::vector<std::string> names;
  for (std::int64_t rank = 0; rank < team_.size; ++rank) {
    const std::string& name = names.emplace_back(dcp_member_name(rank));
    if (rank > 0) {
      folder_.fs.revalidate(scratch() / name);
      transaction.adopt(name);
      folder_.fs.remove(scratch() / receipt_name(rank));
      if (fingerprint(transaction.record().members.back()) !=
          receipts[static_cast<std::size_t>(rank)]) {
        fail<Error>("step {} was not saved: the file of rank {} is not the one on its receipt",
                    record().step, rank);
      }
    }
  }
  transaction.write(
      kDcpMetadataName,
      text_producer(write_dcp_metadata(describe_dcp_members(folder_.fs, scratch(), names))));
  return with_nan;
}

void RankCommit::announce(const Committed& committed) const {
  try {
    post_verdict(0, compose("{}{}", committed.size_bytes, committed.diverged ? kDivergedMark : ""));
  } catch (const IoError& error) {
    warn(compose("step {} is saved, but the other ranks cannot be told: {}", record().step,
                 error.what()));
  }
}

std::optional<Committed> RankCommit::look_for_verdict() const {
  const auto verdict = read_slot(folder_, record().commit % kVerdictSlots, ticket_.attempt);
  if (!verdict) {
    return std::nullopt;
  }
  if (verdict->code != 0) {
    withdraw();
    throw_notice(*verdict, 0, folder_.path / record().name, record().step);
  }
  std::uint64_t size_bytes = 0;
  std::from_chars(verdict->text.data(), verdict->text.data() + verdict->text.size(), size_bytes);
  return Committed{size_bytes, verdict->text.ends_with(kDivergedMark)};
}

Committed RankCommit::deliver(const Producer& produce, const NanSearch& search) {
  const std::string name = dcp_member_name(team_.rank);
  try {
    folder_.fs.revalidate(scratch());
    write_new_file(folder_.fs, scratch() / name, produce);
    const Member member = describe_member(folder_.fs, scratch() / name, name);
    written_ = true;
    post_receipt(0, fingerprint(member), search.found());
  } catch (const IoError& error) {
    look_for_verdict();  // If rank 0 has removed the folder, it knows the cause.
    throw IoError(error.code(), error.path(), compose("rank {} {}", team_.rank, error.action()));
  }
  std::optional<Committed> committed;
  poll_until(2 * team_.timeout, [&] {
    committed = look_for_verdict();
    return committed.has_value();
  });
  if (!committed) {
    fail<TimeoutError>("step {} is not known to be saved: rank 0 gave no verdict within {:g} s",
                       record().step, 2 * team_.timeout.count());
  }
  folder_.fs.revalidate(folder_.path / record().name);  // The caller may open it at once.
  return *committed;
}

// Rank 0 may have cleared the folder before this rank had written to it.
void RankCommit::withdraw() const noexcept {
  try {
    folder_.fs.remove(scratch() / dcp_member_name(team_.rank));
    folder_.fs.remove(scratch() / receipt_name(team_.rank));
    folder_.fs.remove(scratch());
  } catch (...) {
    // The last rank to leave removes it, or else the next writer.
  }
}

void RankCommit::give_up(const std::exception_ptr& failure) const noexcept {
  try {
    const Notice notice = notice_of(failure);
    if (team_.rank == 0) {
      post_verdict(notice.code, notice.text);
    } else if (!written_) {
      folder_.fs.remove(scratch() / dcp_member_name(team_.rank));  // On a full disk, makes room.
      post_receipt(notice.code, notice.text);
    }
  } catch (...) {
    // They will time out.
  }
  try {
    if (team_.rank != 0) {
      look_for_verdict();  // If rank 0 has given up already, it may have missed that receipt.
    }
  } catch (...) {
    // The caller has a failure to report.
  }
}

}  // namespace waypost
