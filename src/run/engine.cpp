#include "run/engine.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "catalog/retention/ranking.hpp"
#include "catalog/state/codec.hpp"
#include "io/threads.hpp"
#include "run/drill/job.hpp"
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
      position_(catalog_ ? Position(catalog_->inventory()) : Position(Inventory(folder()))),
      writer_(options.max_staging_bytes) {}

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

std::shared_ptr<detail::Outcome> Engine::submit(const Lock& lock, const Record& record, SaveJob job,
                                                Feeder* feeder, bool wait) {
  auto outcome = writer_.submit(std::move(job), feeder, wait || drill::is_active());
  position_.saved(record);
  note_new_position(lock);
  std::erase_if(unfinished_, [](const Unfinished& each) { return each.outcome->is_done(); });
  unfinished_.push_back({record.commit, record.metrics, outcome});
  drill::stop_after_save(folder().path, record, catalog_.has_value());
  return outcome;
}

void Engine::record_commit() {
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
    catalog().retirer().apply_retention();
  } catch (const Stopped&) {
    // The next save takes up what is left.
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
  const Record record = transaction->record();
  const auto result = std::make_shared<Checkpoint>();
  SaveJob job{compose("step {}", step), transaction->path(),
              plan_torch_file({with_step_and_metrics(document.root, step, metrics), document.notes,
                               document.info},
                              encode(record)),
              [this, transaction, result](const Producer& produce) {
                transaction->write(produce);
                *result = commit(*transaction);
                retire();
              },
              std::move(late)};
  transaction.reset();  // Only the job holds it now, so a failed save's files go when the job does.
  return {submit(lock, record, std::move(job), feeder, wait), result};
}

std::optional<Checkpoint> Engine::resume(const Selector& source, const Restore& restore) {
  const auto lock = enter();
  writer_.drain();
  const Selector chosen = drill::source_to_resume(folder().path, source);
  auto checkpoint = Resumer(catalog(), position_).resume(chosen, restore);
  note_new_position(lock);
  drill::report_resume(folder().path, checkpoint);
  return checkpoint;
}

std::optional<Checkpoint> Engine::resume_by_path(const Selector& source, const Visit& visit) {
  const auto lock = enter();
  writer_.drain();
  const Selector chosen = drill::source_to_resume(folder().path, source);
  auto checkpoint = Resumer(catalog(), position_).resume_by_path(chosen, visit);
  note_new_position(lock);
  drill::report_resume(folder().path, checkpoint);
  return checkpoint;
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

void Engine::apply_retention() {
  const std::lock_guard lock(mutex_);
  if (pid_ == ::getpid() && catalog_ && !unfinished_.empty()) {
    writer_.drain();
    retire();
  }
}

bool Engine::due(std::int64_t step, bool last) {
  const auto lock = enter();
  position_.check(step);
  return schedule_.is_due(step) || last || drill::is_active();
}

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
                          return entry.is_usable() &&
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
  closed_ = true;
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
