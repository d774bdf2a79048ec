#include "run/engine.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "catalog/retention/ranking.hpp"
#include "catalog/retention/room.hpp"
#include "catalog/state/codec.hpp"
#include "io/threads.hpp"
#include "run/drill/job.hpp"
#include "run/rewinding.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

CatalogOptions catalog_options(const RunOptions& options) {
  const std::string extension = Naming(options.filename).extension();
  if (extension == ".safetensors") {
    throw UsageError(
        "a run's checkpoints are torch files, and torch.load would misread one named "
        "'.safetensors'; use '.pt'");
  }
  return {options.filename, "best" + extension, "latest" + extension, Collision::Suffix,
          options.keep};
}

Value with_step_and_metrics(const Value& root, std::int64_t step, const Metrics& metrics) {
  Dict numbers;
  for (const auto& [name, value] : metrics) {
    numbers.entries.emplace_back(name, value);
  }
  Dict entries = root.as<Dict>();
  entries.entries.emplace_back("step", step);
  entries.entries.emplace_back("metrics", std::move(numbers));
  return entries;
}

}  // namespace

void check_entry_name(const std::string& name, const std::set<std::string>& taken) {
  if (name == "step" || name == "metrics" || name == "rng") {
    fail<UsageError>(
        "the name {} is reserved, as are all of 'step', 'metrics' and 'rng'; choose another",
        quote(name));
  }
  if (name.empty() || taken.contains(name)) {
    fail<UsageError>("the name {} is empty, or is already that of a tracked object; choose another",
                     quote(name));
  }
}

std::shared_ptr<Engine> Engine::open(FileSystem& fs, const Path& path, const RunOptions& options,
                                     bool is_writer) {
  // The options are checked before anything is created or closed.
  catalog_options(options);
  StopSignals::check(options.stop_on);
  const Path folder = drill::folder_to_write(absolute_path(path));

  static auto* const mutex = new std::mutex;
  static auto* const engines = new std::vector<std::weak_ptr<Engine>>;
  std::unique_lock lock(*mutex);
  std::erase_if(*engines, [](const auto& engine) { return engine.expired(); });
  const auto others = *engines;
  lock.unlock();
  fs.revalidate(folder);  // Another machine may have made it since this one last looked.
  const auto info = fs.stat(folder, Links::Resolve);
  for (const auto& each : others) {
    const auto other = each.lock();
    if (!info || !other || other->pid_ != ::getpid() || &other->folder().fs != &fs) {
      continue;
    }
    const Folder& theirs = other->folder();  // It may have been moved here since it was opened.
    if (fs.stat(theirs.path, Links::Resolve).value_or(FileInfo()).is_same_file(*info) ||
        (theirs.identity && theirs.identity->folder.is_same_file(*info))) {
      other->shut({});
    }
  }

  // A forked child has the object without its threads or memory, so it must leave it alone.
  std::shared_ptr<Engine> engine(new Engine(fs, folder, options, is_writer), [](Engine* ending) {
    if (ending->pid_ == ::getpid()) {
      delete ending;
    }
  });
  lock.lock();
  engines->push_back(engine);
  // A dropped engine stays in the list until it has shut. Otherwise an `open` on another thread
  // would find the folder busy in the meantime, with no engine to wait for.
  return {engine.get(), [engine](Engine* dropped) {
            if (dropped->pid_ == ::getpid()) {
              const InterruptScope uninterrupted([] {});
              dropped->shut({});
            }
          }};
}

Engine::Engine(FileSystem& fs, const Path& path, const RunOptions& options, bool is_writer)
    : pid_(::getpid()),
      filename_(options.filename),
      catalog_(is_writer ? std::optional<Catalog>(std::in_place, fs, path, catalog_options(options))
                         : std::optional<Catalog>()),
      viewer_(std::make_shared<detail::Viewer>(catalog_ ? catalog_->folder() : Folder{fs, path})),
      schedule_(options),
      overhead_(options.overhead),
      position_(catalog_ ? Position(catalog_->inventory()) : Position(Inventory(folder()))),
      writer_(options.max_staging_bytes) {
  if (catalog_ && makes_slim(options.keep)) {
    slimmer_.emplace(catalog_->folder(), catalog_->inventory().settings(),
                     [this] { return schedule_.is_asked_to_stop(); });
  }
}

Engine::Lock Engine::enter() {
  const Path& path = folder().path;
  if (pid_ != ::getpid()) {
    fail<UsageError>("the run {} belongs to process {}, and a forked child cannot use it",
                     quote_path(path), pid_);
  }
  std::unique_lock lock(mutex_);
  if (closed_) {
    fail<UsageError>("this handle of the run {} is closed, or the run was opened again since",
                     quote_path(path));
  }
  return lock;
}

void Engine::check_save(std::int64_t step) {
  const auto lock = enter();
  writer_.throw_failure();
  position_.check(step);
}

Catalog& Engine::catalog() {
  if (!catalog_) {
    throw UsageError("only rank 0 can do this");
  }
  return *catalog_;
}

std::shared_ptr<Transaction> Engine::begin(const Lock& /*lock*/, std::int64_t step,
                                           const Metrics& metrics, bool pin, Shape shape) {
  position_.check(step);
  for (const std::string& name : catalog().naming().metrics()) {
    if (!metrics.contains(name)) {
      warn_once_(
          compose("the filename {} names the metric {}, which this save lacks; it shows as 'nan'",
                  quote(filename_), quote(name)));
    }
  }
  return catalog().begin(
      {step, metrics, pin, position_.lineage_for(step, catalog().last_commit()), shape});
}

IoError Engine::with_remedy(const IoError& error, std::uint64_t size_bytes) {
  if (!catalog_ || !means_full_disk(error.code())) {
    return error;
  }
  const Entry* last = catalog_->inventory().latest();  // One rank's share is not the whole.
  size_bytes = std::max(size_bytes, last == nullptr ? 0 : last->size);
  return {error.code(), error.path(), error.action(),
          remedy_for_full_disk(catalog_->inventory(), size_bytes)};
}

SaveJob Engine::metered(SaveJob job) {
  job.commit = [this, size_bytes = job.plan.size,
                commit = std::move(job.commit)](const Producer& produce) {
    const auto start = std::chrono::steady_clock::now();
    try {
      commit(produce);
    } catch (const IoError& error) {
      throw with_remedy(error, size_bytes);
    }
    meter_.note_written(size_bytes, std::chrono::steady_clock::now() - start);
  };
  return job;
}

std::shared_ptr<detail::Outcome> Engine::submit(const Lock& lock, const Record& record, SaveJob job,
                                                Feeder* feeder, bool wait) {
  auto outcome = writer_.submit(metered(std::move(job)), feeder, wait || drill::is_active());
  meter_.note_submitted(outcome);
  position_.saved(record);
  note_new_position(lock);
  std::erase_if(unfinished_, [](const Unfinished& each) { return each.outcome->is_done(); });
  unfinished_.push_back({record.commit, record.metrics, outcome});
  drill::stop_after_save(folder().path, record, catalog_.has_value());
  return outcome;
}

void Engine::record_commit() {
  take_in_slim_entries();
  catalog().retirer().apply_retention({.spares = [](const Entry& /*entry*/) { return true; }});
}

void Engine::retire() {
  // Without this bound, a job that saves only when it is stopped would never retire anything.
  constexpr std::size_t kMostPutOff = 2;
  struct Stopped : std::exception {};

  std::optional<InterruptScope> until_stopped;
  if (schedule_.is_asked_to_stop()) {
    const RetentionPlan plan = plan_retention(catalog().inventory());
    if (plan.unverified() != nullptr && plan.unwanted.size() <= kMostPutOff) {
      record_commit();
      return;
    }
  } else if (writer_.is_on_its_thread()) {  // The job's last save would have to wait behind this.
    until_stopped.emplace([this] {
      if (schedule_.is_asked_to_stop()) {
        throw Stopped();
      }
    });
  }
  try {
    apply_rules();
    check_room();
  } catch (const Stopped&) {
    // The next save takes up what is left.
  }
}

void Engine::apply_rules() {
  take_in_slim_entries();
  catalog().retirer().apply_retention();
  if (!slimmer_) {
    return;
  }
  slimmer_->ask(catalog().retirer().take_slimmings());
  // A rewrite needs room of its own for a while, and must never take that of the next save.
  const Entry* latest = catalog().inventory().latest();
  const auto free = folder().fs.free_bytes(folder().path);
  if (detail::is_exiting() || (free && latest != nullptr && *free < 2 * latest->size)) {
    slimmer_->finish();
  }
}

// They have been verified, which spares the next plan reading them again.
void Engine::take_in_slim_entries() {
  for (Entry& entry : slimmer_ ? slimmer_->take_results() : std::vector<Entry>()) {
    catalog().inventory().replace(std::move(entry));
  }
}

// An optimizer has no state before its first step, so a later save may be far larger than the
// first.
void Engine::check_room() {
  const Entry* latest = catalog().inventory().latest();
  if (latest == nullptr || latest->size - latest->size / 10 <= forecast_for_bytes_) {
    return;
  }
  forecast_for_bytes_ = latest->size;
  try {
    if (const auto warning = forecast_full_disk(catalog().inventory())) {
      warn(*warning);
      forecast_for_bytes_ = UINT64_MAX;
    }
  } catch (const Error&) {
    // The save is durable, and must not fail for a forecast.
  }
}

void Engine::note_new_position(const Lock& /*lock*/) {
  step_ = position_.step();
  schedule_.restart();
}

void Engine::move_to(const Lock& lock, std::int64_t step, Lineage lineage) {
  position_.move_to(step, std::move(lineage));
  note_new_position(lock);
}

Pending<Checkpoint> Engine::save(std::int64_t step, const Metrics& metrics,
                                 const Document& document, Feeder* feeder, bool pin, bool wait,
                                 std::shared_ptr<LateCopy> late) {
  const auto lock = enter();
  auto transaction = begin(lock, step, metrics, pin, Shape::File);
  Record record = transaction->record();
  record.nan_at_start.emplace();  // As it will usually be, in which case it is written only once.
  const auto result = std::make_shared<Checkpoint>();
  const Value root = with_step_and_metrics(document.root, step, metrics);
  const auto search = std::make_shared<NanSearch>(document.trained);
  // The record comes first in the file, so it leaves room for what the search will find.
  const std::size_t room = encode(record).size() + kDivergenceBytes;
  const auto record_text = [room](const Record& final) {
    std::string text = encode(final);
    text.resize(room, ' ');
    return text;
  };
  Plan plan = plan_torch_file({root, document.notes, document.info}, record_text(record),
                              [this, record_text, search, transaction] {
                                judge_divergence(*transaction, search->found(), *search);
                                return record_text(transaction->record());
                              });
  search->attach(plan, root);
  SaveJob job{compose("step {}", step), transaction->path(), std::move(plan),
              [this, transaction, result](const Producer& produce) {
                transaction->write(produce);
                *result = commit(*transaction);
                retire();
              },
              std::move(late)};
  transaction.reset();  // Only the job holds it now, so a failed save's files go when the job does.
  return {submit(lock, record, std::move(job), feeder, wait), result};
}

// The checkpoint to resume from may be one that is about to be made slim.
void Engine::prepare_to_resume() {
  writer_.drain();
  finish_slimming(Seconds(0));
  take_in_slim_entries();
}

std::optional<Checkpoint> Engine::resume(const Selector& source, const Restore& restore) {
  const auto lock = enter();
  prepare_to_resume();
  const Selector chosen = drill::source_to_resume(folder().path, source);
  auto checkpoint = Resumer(catalog(), position_).resume(chosen, restore);
  note_new_position(lock);
  drill::report_resume(folder().path, checkpoint);
  return checkpoint;
}

std::optional<Checkpoint> Engine::resume_by_path(const Selector& source, const Visit& visit) {
  const auto lock = enter();
  prepare_to_resume();
  const Selector chosen = drill::source_to_resume(folder().path, source);
  auto checkpoint = Resumer(catalog(), position_).resume_by_path(chosen, visit);
  note_new_position(lock);
  drill::report_resume(folder().path, checkpoint);
  return checkpoint;
}

Checkpoint Engine::rewind(const Selector& checkpoint) {
  const std::lock_guard lock(mutex_);
  if (closed_ || pid_ != ::getpid()) {
    return view().rewind(checkpoint);
  }
  prepare_to_resume();
  Checkpoint chosen = rewind_run(*viewer_, checkpoint, Rewinder::OwnJob);
  position_.await_resume();
  return chosen;
}

void Engine::judge_divergence(Transaction& transaction, std::span<const std::string> with_nan,
                              const NanSearch& own) {
  transaction.judge_divergence(catalog().inventory(), with_nan);
  if (!transaction.record().has_diverged() && own.is_widespread()) {
    warn_once_in_job_(early_divergence_text(folder().path));
  }
}

void Engine::avoid_names(std::set<std::string> names) {
  const auto lock = enter();
  catalog().avoid_names(std::move(names));
}

void Engine::drain(std::optional<Seconds> timeout) {
  if (pid_ == ::getpid()) {
    writer_.drain(timeout);
  }
}

void Engine::finish_slimming(std::optional<Seconds> timeout) {
  if (slimmer_) {
    slimmer_->finish(timeout);
  }
}

bool Engine::apply_retention(std::optional<Seconds> timeout) {
  const std::lock_guard lock(mutex_);
  if (pid_ != ::getpid() || !catalog_ || unfinished_.empty()) {
    return false;
  }
  writer_.drain();
  retire();
  finish_slimming(timeout);
  return slimmer_.has_value();
}

bool Engine::is_called_for(std::int64_t step, bool last) {
  const auto lock = enter();
  position_.check(step);
  return schedule_.is_due(step) || last || drill::is_active();
}

bool Engine::is_affordable() { return overhead_ && meter_.has_paid_for_last_save(*overhead_); }

bool Engine::is_best(const Metrics& metrics) {
  const std::lock_guard lock(mutex_);
  // This comes before the scan, so that a save that ends meanwhile is seen in one or the other.
  std::erase_if(unfinished_, [](const Unfinished& each) { return each.outcome->is_done(); });
  return viewer_->look([&](const Inventory& inventory) {
    const auto rule = inventory.ranking_rule();
    if (!rule) {
      throw UsageError("is_best needs a Best rule in keep, to name the metric and its direction");
    }
    const double score = score_of(metrics, *rule);
    const auto stands = [&](std::uint64_t commit, const Metrics& theirs) {
      const double other = score_of(theirs, *rule);
      return !position_.abandons(commit) && !std::isnan(other) &&
             !is_better(score, other, rule->mode);
    };
    const auto& entries = inventory.entries();
    return !std::isnan(score) &&
           std::none_of(entries.begin(), entries.end(),
                        [&](const Entry& entry) {
                          return entry.is_usable() && !entry.record.has_diverged() &&
                                 stands(entry.record.commit, entry.record.metrics);
                        }) &&
           std::none_of(unfinished_.begin(), unfinished_.end(),
                        [&](const Unfinished& each) { return stands(each.commit, each.metrics); });
  });
}

std::shared_ptr<Buffer> Engine::expect_state(std::uint64_t size_bytes) {
  const auto lock = enter();
  return writer_.prefault(size_bytes);
}

void Engine::wait(std::optional<Seconds> timeout) {
  if (pid_ == ::getpid()) {
    writer_.drain(timeout);
    writer_.throw_failure();
  }
}

void Engine::shut(std::optional<Seconds> timeout) {
  const std::lock_guard lock(mutex_);
  writer_.drain(timeout);
  writer_.release_memory();
  finish_slimming(timeout);
  slimmer_.reset();
  closed_ = true;
  meter_.close();
  schedule_.close();
  catalog_.reset();
}

void Engine::close(std::optional<Seconds> timeout) {
  if (pid_ == ::getpid()) {
    shut(timeout);
    writer_.throw_failure();
  }
}

}  // namespace waypost
