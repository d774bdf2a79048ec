#include "catalog/state/claims.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <random>
#include <sstream>

#include "io/heartbeat.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using namespace std::chrono_literals;

struct KindOfClaim {
  std::string_view word;
  std::chrono::seconds lapses_after;
};

// In the order of Subject::Kind. Others wait for the first two, and each holder finds out if it was
// taken for dead. The last two only take up disk space, so they outlast a longer stall.
constexpr std::array<KindOfClaim, 4> kKindsOfClaim = {
    {{"writer", 30s}, {"metadata", 20s}, {"hold", 120s}, {"place", 120s}}};

const KindOfClaim& kind_of(Subject subject) {
  return kKindsOfClaim.at(static_cast<std::size_t>(subject.kind));
}

std::string claim_name(Subject subject, bool is_locked, const Mount& mount) {
  const ProcessId self = this_process();
  std::string host = host_name();
  std::ranges::replace_if(
      host, [](unsigned char each) { return std::isalnum(each) == 0 && each != '.'; }, '-');
  return compose("{},{},{},{:d},{:d},{:08x},{:08x},{:08x},{},{}", kind_of(subject).word,
                 subject.commit, self.pid, is_locked, mount.lags, mount.lock_domain, this_boot(),
                 self.machine, random_id(), host);
}

std::optional<ListedClaim> parse_claim(const std::string& name) {
  std::string spaced = name;
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream fields(spaced);
  ListedClaim claim;
  std::string word;
  std::string id;
  fields >> word >> claim.subject.commit >> claim.process.pid >> claim.is_locked >> claim.lags >>
      std::hex >> claim.lock_domain >> claim.boot >> claim.process.machine >> id;
  const auto* kind = std::ranges::find(kKindsOfClaim, word, &KindOfClaim::word);
  if (!fields || kind == kKindsOfClaim.end()) {
    return std::nullopt;
  }
  fields >> claim.host;
  claim.name = name;
  claim.subject.kind = static_cast<Subject::Kind>(kind - kKindsOfClaim.begin());
  return claim;
}

// Nothing here is synced, since a claim means nothing once its process has ended.
void create_claim_file(const Folder& folder, const Path& path) {
  const auto unless = [](int harmless, const auto& call) {
    try {
      call();
      return true;
    } catch (const IoError& error) {
      if (error.code() != harmless) {
        throw;
      }
      return false;
    }
  };
  if (!unless(ENOENT, [&] { folder.fs.open(path, OpenMode::Create); })) {
    if (unless(EEXIST, [&] { folder.fs.make_directory(folder.claims()); })) {
      folder.fs.inherit_permissions(folder.claims());
    }
    folder.revalidate(folder.claims());
    folder.fs.open(path, OpenMode::Create);
  }
}

// Returns whether the claim was still there.
bool revoke(const Folder& folder, const ListedClaim& claim) {
  const Path path = folder.claims() / claim.name;
  const bool stands = folder.stat(path).has_value();
  try {
    folder.fs.remove(path);
  } catch (const IoError& error) {
    if (!means_read_only(error)) {
      throw;
    }
  }
  return stands;
}

// Watches a foreign claim, and adds the time that this takes to `waited`. Returns whether its
// holder renewed it.
bool is_renewed(const Folder& folder, const ListedClaim& claim, const Claims::Life& life,
                std::chrono::milliseconds& waited) {
  bool told = claim.subject.kind != Subject::Kind::Writer;
  std::chrono::milliseconds pause = 1ms;
  for (auto watched = 0ms; watched < life.left; watched += pause) {
    pause = std::min(2 * pause, 250ms);
    folder.fs.pause(pause);
    waited += pause;
    poll_interrupt();
    const auto info = folder.stat(folder.claims() / claim.name);
    if (!info || info->modified_ns != life.renewed_ns) {
      return info.has_value();
    }
    if (watched > 2 * kHeartbeatInterval && !std::exchange(told, true)) {
      warn_of_silent_writer(folder, claim.process, claim.host, (life.left - watched) / 1s * 1s);
    }
  }
  return false;
}

}  // namespace

void warn_of_silent_writer(const Folder& folder, const ProcessId& process, const std::string& host,
                           std::chrono::seconds wait) {
  warn(compose(
      "the run {} was open for writing in process {} on {}, which shows no sign of life; waiting "
      "up to {} s to take its place",
      quote_path(folder.path), process.pid, printable(host), wait.count()));
}

Claim::Claim(const Folder& folder, Subject subject, bool is_locked, std::unique_ptr<FileLock> lock)
    : folder_(folder),
      pid_(::getpid()),
      lock_(std::move(lock)),
      path_(folder.claims() / claim_name(subject, is_locked, folder.mount())) {
  make();
}

bool Claim::make() {
  try {
    create_claim_file(folder_, path_);
  } catch (const IoError& error) {
    // On a full disk a run must still open, to resume, and `prune` must still make room. A writer
    // also goes on if `.waypost` was deleted.
    if (error.code() == ENOSPC || error.code() == EDQUOT || error.code() == ENOENT ||
        means_read_only(error)) {
      return false;
    }
    throw;
  }
  if (!std::exchange(was_made_, true)) {
    heartbeat_ = folder_.fs.keep_touching(path_);
  }
  return true;
}

Claim::~Claim() {
  heartbeat_.reset();
  try {
    if (was_made_ && pid_ == ::getpid()) {  // A forked child has the object, not the claim.
      folder_.fs.remove(path_);
    }
  } catch (const IoError&) {
    // It lapses.
  }
}

Claims::Claims(const Folder& folder, bool locks_work, const Claim* own)
    : folder_(folder), own_(own != nullptr && own->was_made() ? own->path() : Path()) {
  for (const std::string& name :
       own_.empty() ? folder.list_if_present(folder.claims()) : folder.fs.list(folder.claims())) {
    if (auto claim = name == own_.filename() ? std::nullopt : parse_claim(name)) {
      const bool lock_decides =
          locks_work && claim->is_locked && claim->lock_domain == folder.mount().lock_domain;
      (lock_decides ? others_ : foreign_).push_back(std::move(*claim));
    }
  }
}

std::optional<Claims::Life> Claims::life_within(const ListedClaim& claim,
                                                std::chrono::seconds limit) const {
  const bool ended = claim.boot == this_boot() && !is_alive(claim.process).value_or(true);
  const auto info = ended ? std::nullopt : folder_.stat(folder_.claims() / claim.name);
  if (!info) {
    return std::nullopt;
  }
  const auto own = own_.empty() ? std::nullopt : folder_.fs.stat(own_, Links::Keep);
  const std::chrono::nanoseconds now =
      own ? own->modified_ns * 1ns : std::chrono::system_clock::now().time_since_epoch();
  const auto age = std::max(now - info->modified_ns * 1ns, 0ns);
  return age < limit ? std::optional(Life{info->modified_ns, limit - age}) : std::nullopt;
}

std::optional<Claims::Life> Claims::life_of(const ListedClaim& claim) const {
  // Through a mount that lags, a renewal may not show. The metadata lock cannot wait that long.
  const bool may_be_hidden = folder_.mount().lags && claim.subject.kind != Subject::Kind::Metadata;
  return life_within(claim,
                     kind_of(claim.subject).lapses_after + (may_be_hidden ? kLongestLag : 0s));
}

std::optional<std::int64_t> Claims::remote_writer_renewed_ns() const {
  std::optional<std::int64_t> last;
  for (const ListedClaim& claim : others_) {
    if (claim.subject.kind == Subject::Kind::Writer && claim.boot != this_boot()) {
      if (const auto info = folder_.stat(folder_.claims() / claim.name)) {
        last = std::max(info->modified_ns, last.value_or(0));
      }
    }
  }
  return last;
}

bool Claims::revoke_earlier_writers() const {
  bool may_live = false;
  for (const ListedClaim& claim : others_) {
    if (claim.subject.kind == Subject::Kind::Writer && revoke(folder_, claim)) {
      may_live = may_live || claim.boot != this_boot();
    }
  }
  return may_live;
}

void Claims::sweep() const {
  if (own_.empty()) {  // Then nothing tells the time by the clock that stamps the claims.
    return;
  }
  for (const auto* claims : {&foreign_, &others_}) {
    for (const ListedClaim& claim : *claims) {
      if (!life_within(claim, 1h)) {
        revoke(folder_, claim);
      }
    }
  }
}

SoleClaim claim_alone(const Folder& folder, Subject subject, bool locks_work,
                      std::chrono::seconds patience) {
  std::set<std::string> ended;  // They stay listed if this process may not remove them.
  bool revoked = false;
  std::chrono::milliseconds waited = 0ms;
  for (unsigned round = 1;; ++round) {
    auto own = std::make_unique<Claim>(folder, subject, locks_work);
    Claims listed(folder, locks_work, own.get());
    const auto rival = std::ranges::find_if(listed.foreign(), [&](const ListedClaim& each) {
      return each.subject.kind == subject.kind && !ended.contains(each.name);
    });
    if (rival == listed.foreign().end()) {
      return {std::move(own), std::move(listed), std::nullopt, revoked};
    }
    const auto life = listed.life_of(*rival);
    own.reset();
    if (!life || !is_renewed(folder, *rival, *life, waited)) {
      revoked = revoke(folder, *rival) || revoked;
      ended.insert(rival->name);
    } else if (waited >= patience) {
      return {nullptr, listed, *rival};
    }
    // Two that gave way to each other must not come back in step.
    folder.fs.pause(1ms * (std::random_device()() % std::min(4 * round, 200U)));
  }
}

}  // namespace waypost
