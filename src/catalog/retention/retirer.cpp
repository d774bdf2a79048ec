#include "catalog/retention/retirer.hpp"

#include <algorithm>
#include <array>

#include "catalog/retention/links.hpp"
#include "catalog/retention/removal.hpp"

namespace waypost {
namespace {

// What the rules did not want, or not whole, even before the saves of the last few minutes.
std::vector<const Entry*> unwanted_before_the_lag(const Inventory& inventory,
                                                  RetentionOptions options) {
  const auto then = std::chrono::system_clock::now().time_since_epoch() - kLongestLag;
  options.considers = [then, also = std::move(options.considers)](const Entry& entry) {
    return std::chrono::microseconds(entry.record.time_us) < then && (!also || also(entry));
  };
  RetentionPlan plan = plan_retention(inventory, options);
  for (const Slimming& slimming : plan.to_slim) {
    plan.unwanted.push_back(inventory.find(slimming.entry.name));
  }
  std::ranges::sort(plan.unwanted);
  return std::move(plan.unwanted);
}

}  // namespace

std::string absent_metric_text(const Folder& folder, const std::string& metric) {
  return compose(
      "no checkpoint in {} has the metric {} that a Best rule ranks by, so none is retired; "
      "pass it to save or report, or correct the rule",
      quote_path(folder.path), quote(metric));
}

bool Retirer::or_warn(const char* what, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    warn_once_(compose("{} {}: {}", what,
                       role_ == Role::Writer ? "is put off until the next save" : "failed",
                       error.what()));
    return false;
  }
}

std::vector<std::string> Retirer::retire(const Planner& make_plan) {
  using Purpose = MetadataLock::Purpose;
  std::vector<std::string> retired;
  const Entry* unverified = nullptr;
  do {
    if (unverified != nullptr) {
      verify(*unverified);
    }
    const MetadataLock lock(inventory_.folder(),
                            role_ == Role::DryRun ? Purpose::DryRun : Purpose::Change);
    const RetentionPlan made = make_plan(lock);
    unverified = made.unverified();
    slimmings_ = unverified == nullptr ? made.to_slim : std::vector<Slimming>();
    if (update_bookkeeping(lock, made.retirable())) {
      retired = withdraw_all(lock, made.retirable());
    }
  } while (unverified != nullptr);
  destroy_remains();
  return retired;
}

std::vector<std::string> Retirer::apply_retention(const RetentionOptions& options) {
  const auto make_plan = [&](const MetadataLock& lock) {
    inventory_.refresh();
    RetentionPlan made = plan(lock, options);
    if (!rests_on_unchanged_files(made)) {
      inventory_.rescan();
      made = plan(lock, options);
    }
    // With a follower at work, the metric is probably on its way.
    if (made.absent_metric && !lock.last_place()) {
      warn_once_(absent_metric_text(inventory_.folder(), *made.absent_metric));
    }
    return made;
  };
  std::vector<std::string> retired;
  or_warn("retiring old checkpoints", [&] { retired = retire(make_plan); });
  return retired;
}

std::vector<std::string> Retirer::remove(const std::set<std::string>& names) {
  return retire([&](const MetadataLock& lock) {
    inventory_.rescan();
    RetentionPlan made;
    for (const Entry& entry : inventory_.entries()) {
      if (names.contains(entry.name) && !entry.pinned && !lock.is_held(entry.record.commit)) {
        made.unwanted.push_back(&entry);
      }
    }
    return made;
  });
}

RetentionPlan Retirer::plan(const MetadataLock& lock, RetentionOptions options) {
  const auto place = lock.last_place();
  std::optional<std::vector<const Entry*>> long_unwanted;
  if (lock.may_miss_changes()) {
    warn_once_(compose(
        "pins, holds and reports from other machines can take minutes to show in {}, as it is on a "
        "mounted bucket or has folders that this user may not write; so each checkpoint is kept "
        "for "
        "{} minutes longer than the rules say",
        quote_path(inventory_.folder().path), kLongestLag.count()));
    long_unwanted = unwanted_before_the_lag(inventory_, options);
  }
  options.spares = [&, also = std::move(options.spares)](const Entry& entry) {
    const bool awaited = place && entry.record.commit > *place &&
                         entry.status == EntryStatus::Current &&
                         find_absent_metric(std::array{&entry}, inventory_.settings().rules);
    return awaited || lock.is_held(entry.record.commit) || (also && also(entry)) ||
           (long_unwanted && !std::ranges::binary_search(*long_unwanted, &entry));
  };
  return plan_retention(inventory_, options);
}

// A save must cost about the same in a large run, so a writer does not rescan. It looks at the
// files that the plan rests on, and the older survivors of a long Last rule take turns at that.
bool Retirer::rests_on_unchanged_files(const RetentionPlan& plan) {
  constexpr std::size_t kShare = 32;
  std::vector<const Entry*> watched = plan.unwanted;
  if (const Entry* best = inventory_.best()) {
    watched.push_back(best);
  }
  ++round_;
  if (plan.successors.size() <= 3 * kShare) {
    watched.insert(watched.end(), plan.successors.begin(), plan.successors.end());
  } else {
    const std::size_t rounds = plan.reasons.size() / kShare;
    for (const Reason& reason : plan.reasons) {
      const bool waits = std::holds_alternative<Last>(*reason.rule) && reason.place > kShare &&
                         reason.entry->record.commit % rounds != round_ % rounds;
      if (!waits && std::ranges::binary_search(plan.successors, reason.entry)) {
        watched.push_back(reason.entry);
      }
    }
  }
  return std::ranges::all_of(watched,
                             [&](const Entry* entry) { return inventory_.is_unchanged(*entry); });
}

void Retirer::verify(const Entry& entry) {
  const Folder& folder = inventory_.folder();
  const auto is_gone = [&] { return !folder.stat(anchor_path(folder, entry.name, entry.shape)); };
  const auto is_slimmer_now = [&] {
    const auto now = record_at(folder.fs, folder.path / entry.name);
    return now && now->slim != entry.record.slim;
  };
  Integrity found;
  try {
    found = Integrity::from(verify_entry(folder, entry));
  } catch (const IoError&) {
    if (!is_gone() && !is_slimmer_now()) {
      throw;
    }
  }
  if (is_gone() || (!found.is_sound() && is_slimmer_now())) {
    inventory_.rescan();  // It was retired or made slim meanwhile, which is no damage.
    return;
  }
  if (found.is_damaged()) {
    warn(compose("{} is damaged: {}. It stays in the folder, and no longer counts",
                 quote_path(folder.path / entry.name), found.reason()));
  }
  record_integrity(entry.name, found);
}

void Retirer::record_integrity(const std::string& name, const Integrity& integrity) {
  const Entry* entry = inventory_.find(name);
  if (entry == nullptr) {
    return;
  }
  Event event{Event::Type::Damaged, {}, entry->info.size, entry->modified_ns(), integrity.reason()};
  event.record.name = name;
  const bool news = integrity.reason() != entry->integrity.reason();
  inventory_.set_integrity(name, integrity);
  if (news && role_ != Role::DryRun) {
    or_warn("recording damage", [&] {
      const MetadataLock lock(inventory_.folder());
      inventory_.journal().append(lock, event);
      if (role_ == Role::Writer) {  // A pruner's inventory may be behind, until its next plan.
        inventory_.refresh();
        update_bookkeeping(lock);
      }
    });
  }
}

bool Retirer::update_bookkeeping(const MetadataLock& lock, Entries leaving) {
  for (const BookkeepingDamage& damage : inventory_.bookkeeping_damage()) {
    warn_once_(damage.text());
  }
  if (role_ == Role::DryRun) {
    return false;
  }
  or_warn("recording the history", [&] { record_history(lock); });
  return move_links(lock, leaving);
}

bool Retirer::move_links(const MetadataLock& lock, Entries leaving) {
  return or_warn("moving the links", [&] {
    for (const std::string& warning : update_links(lock, inventory_, leaving)) {
      warn_once_(warning);
    }
  });
}

void Retirer::record_history(const MetadataLock& lock) {
  // A writer may yet take its newest save back, so nobody else records that for it.
  if (role_ != Role::Writer && inventory_.folder().has_writer()) {
    return;
  }
  if (inventory_.has_lost_lines()) {  // The saves that follow would hide the loss.
    inventory_.journal().add_damaged_line(lock, kLostLines);
    recorded_through_ = 0;
  }
  const auto& entries = inventory_.entries();
  auto entry = std::partition_point(entries.begin(), entries.end(), [&](const Entry& each) {
    return each.record.commit <= recorded_through_;
  });
  std::vector<Event> saves;
  std::uint64_t through = recorded_through_;
  for (; entry != entries.end(); ++entry) {
    if (entry->is_usable()) {
      through = entry->record.commit;
      if (!inventory_.journal().saves().contains(through)) {
        saves.push_back({Event::Type::Saved, entry->record, entry->size});
        saves.back().duration_s = entry->duration_s;
      }
    }
  }
  inventory_.journal().append(lock, saves);
  recorded_through_ = through;
}

std::vector<std::string> Retirer::withdraw_all(const MetadataLock& lock, Entries entries) {
  std::vector<std::string> names;
  if (entries.empty()) {
    return names;
  }
  // The journal is about to be the only trace of them.
  or_warn("syncing the history", [&] { inventory_.journal().sync(lock); });
  for (const Entry* entry : entries) {
    or_warn("retiring a checkpoint", [&] {
      remains_.push_back(withdraw(lock, *entry));
      names.push_back(entry->name);
      remains_unsynced_ = remains_unsynced_ || entry->shape == Shape::File;
    });
  }
  inventory_.erase(names);
  return names;
}

void Retirer::destroy_remains(std::span<const Path> more) {
  remains_.insert(remains_.end(), more.begin(), more.end());
  const Folder& folder = inventory_.folder();
  // Freed blocks can be reused at once, so a name that a power cut brought back would be damaged.
  if (remains_unsynced_ &&
      !or_warn("freeing space", [&] { folder.fs.sync_directory(folder.path); })) {
    return;
  }
  remains_unsynced_ = false;
  std::erase_if(remains_, [&](const Path& remains) {
    return or_warn("freeing space", [&] { destroy(inventory_, remains); });
  });
}

}  // namespace waypost
