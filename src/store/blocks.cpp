#include "store/blocks.hpp"

#include <fcntl.h>

#include <algorithm>
#include <unordered_set>

#include "value/messages.hpp"

namespace waypost::shm {
namespace {

constexpr std::size_t kMostRecentBlocks = 16;

std::string block_name(std::uint64_t id) { return compose("{}{}", kBlockPrefix, id); }

std::string spare_name(std::string_view key) {
  return compose("{}{:016x}", kSparePrefix, hash_key(key));
}

std::unordered_set<std::string> files_in_use(Log& log, bool with_spares) {
  std::unordered_set<std::string> files{std::string(kControlFile)};
  for (const auto* entry : log.current().rows()) {
    if (const auto& item = entry->second.item; item && item->block != 0) {
      files.insert(block_name(item->block));
      if (with_spares) {
        files.insert(spare_name(entry->first));
      }
    }
  }
  files.insert(Log::file_name(log.position().log));
  return files;
}

}  // namespace

std::optional<Draft> Blocks::reuse(const std::string& key, std::uint64_t size_bytes) {
  Draft draft{control_.new_block_id(), {}, {}};
  const std::string name = block_name(draft.id);
  if (!home_.rename(spare_name(key), name)) {
    return std::nullopt;
  }
  draft.claim = claim_segment(home_, name);
  const Descriptor file = home_.open(name, O_RDWR);
  const auto room = static_cast<std::uint64_t>(file.status().st_size);
  if (draft.claim && room >= size_bytes && room <= size_bytes + size_bytes / 4 &&
      !is_pinned(file)) {
    return draft;
  }
  home_.remove(name);
  return std::nullopt;
}

Draft Blocks::create(std::uint64_t size_bytes) const {
  Draft draft;
  while (!draft.claim) {
    draft.id = control_.new_block_id();
    draft.claim = create_segment(home_, block_name(draft.id), size_bytes);
  }
  return draft;
}

void Blocks::attach(Draft& draft) {
  trim();
  Descriptor file = home_.open(block_name(draft.id), O_RDWR);
  if (!file.valid()) {
    throw IoError(errno, home_.path(), "could not open shared memory");
  }
  const struct stat status = file.status();
  if (const auto known = std::ranges::find(recent_, status.st_ino, &Recent::inode);
      known != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, known);
  } else {
    auto mapping = std::make_shared<Mapping>(file, status.st_size, Mapping::Use::SharedUntilFork,
                                             home_.path());
    recent_.push_front({std::move(file), status.st_ino, std::move(mapping)});
  }
  draft.mapping = recent_.front().mapping;
  if (recent_.size() > kMostRecentBlocks) {
    recent_.pop_back();
  }
}

void Blocks::trim() {
  recent_.remove_if([](const Recent& block) {
    return block.mapping->is_lost_to_fork() || block.file.status().st_nlink == 0;
  });
}

std::shared_ptr<Mapping> Blocks::pin(std::uint64_t id) const {
  return pin_segment(home_, block_name(id));
}

void Blocks::retire(const Effects& effects) const {
  for (const auto& [key, block, replaced] : effects.retired) {
    if (replaced) {
      home_.rename(block_name(block), spare_name(key));
    } else {
      home_.remove(block_name(block));
      home_.remove(spare_name(key));
    }
  }
}

void Blocks::sweep(Log& log, bool spares_too) {
  std::vector<std::pair<std::string, Claim>> suspects;
  auto used = files_in_use(log, !spares_too);
  calls_until_sweep_ = used.size() / 8;
  for (std::string& file : home_.list()) {
    if (Claim claim = used.contains(file) ? nullptr : claim_segment(home_, file)) {
      suspects.emplace_back(std::move(file), std::move(claim));
    }
  }
  // A writer lets go of its claim only after its commit, which shows by now.
  if (!suspects.empty()) {
    used = files_in_use(log, !spares_too);
  }
  for (const auto& [file, claim] : suspects) {
    if (!used.contains(file)) {
      home_.remove(file);
    }
  }
  trim();
}

void Blocks::sweep_now_and_then(Log& log) {
  if (calls_until_sweep_-- == 0) {
    sweep(log, false);
  }
}

}  // namespace waypost::shm
