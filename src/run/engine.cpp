#include "run/engine.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "catalog/retention/ranking.hpp"
#include "catalog/state/codec.hpp"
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
                                     const Team& team) {
  // Before anything is created or closed.
  catalog_options(options);
  StopSignals::check(options.stop_on);
  const Path folder = absolute_path(path);

  static auto* const mutex = new std::mutex;
  static auto* const engines = new std::vector<std::weak_ptr<Engine>>;
  std::unique_lock lock(*mutex);
  std::erase_if(*engines, [](const auto& engine) { return engine.expired(); });
  const auto others = *engines;
  lock.unlock();
  const auto info = fs.stat(folder, Follow::Yes);
  for (const auto& each : others) {
    const auto other = each.lock();
    if (!info || !other || other->pid_ != ::getpid() || &other->viewer_->folder().fs != &fs) {
      continue;
    }
    const Folder& theirs = other->folder();  // It may have been moved here since it was opened.
    if (fs.stat(theirs.path, Follow::Yes).value_or(FileInfo()).is_same_file(*info) ||
        (theirs.identity && theirs.identity->folder.is_same_file(*info))) {
      other->shut({});
    }
  }

  // A forked child has the object without its threads or memory, so it must leave it alone.
  std::shared_ptr<Engine> engine(new Engine(fs, folder, options, team), [](Engine* ending) {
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

Engine::Engine(FileSystem& fs, const Path& path, const RunOptions& options, const Team& team)
    : pid_(::getpid()),
      options_(options),
      team_(team),
      catalog_(team.rank == 0
                   ? std::optional<Catalog>(std::in_place, fs, path, catalog_options(options))
                   : std::optional<Catalog>()),
      viewer_(std::make_shared<detail::Viewer>(catalog_ ? catalog_->inventory().folder()
                                                        : Folder{fs, path})),
      signals_(std::in_place, options.stop_on),
      position_(catalog_ ? Position(catalog_->inventory())
                         : Position(Inventory(viewer_->folder()))),
      writer_(options.max_staging_bytes) {}

std::unique_lock<InterruptibleMutex> Engine::enter() {
  const Path& path = viewer_->folder().path;
  if (pid_ != ::getpid()) {
    fail<UsageError>("the run {} belongs to process {}, and a forked child cannot use it",
                     quote_path(path), pid_);
  }
  std::unique_lock turn(turn_);
  if (!signals_) {
    fail<UsageError>("this handle of the run {} is closed, or the run was opened again since",
                     quote_path(path));
  }
  return turn;
}

void Engine::check_save(std::int64_t step) {
  const auto turn = enter();
  writer_.throw_failure();
  position_.check(step);
}

Catalog& Engine::catalog() {
  if (!catalog_) {
    throw UsageError("only rank 0 can do this");
  }
  return *catalog_;
}

std::shared_ptr<Transaction> Engine::begin(std::int64_t step, const Metrics& metrics, bool pin,
                                           Shape shape) {
  position_.check(step);
  return catalog().begin(
      {step, metrics, pin, position_.lineage_for(step, catalog().last_commit()), shape});
}

std::shared_ptr<detail::Outcome> Engine::submit(const Record& record, SaveJob job, Feeder* feeder,
                                                bool wait) {
  auto outcome = writer_.submit(std::move(job), feeder, wait);

  position_.saved(record);
  step_ = record.step;
  last_save_ = std::chrono::steady_clock::now();
  std::erase_if(unfinished_, [](const Unfinished& each) { return each.outcome->is_done(); });
  unfinished_.push_back({record.commit, record.metrics, outcome});
  return outcome;
}

Pending<Checkpoint> Engine::save(std::int64_t step, const Metrics& metrics,
                                 const Document& document, Feeder* feeder, bool pin, bool wait,
                                 std::shared_ptr<LateCopy> late) {
  const auto turn = enter();
  auto transaction = begin(step, metrics, pin, Shape::File);
  const Record record = transaction->record();
  const auto result = std::make_shared<Checkpoint>();
  SaveJob job{compose("step {}", step), transaction->path(),
              plan_torch_file({with_step_and_metrics(document.root, step, metrics), document.notes},
                              encode(record)),
              [this, transaction, result](const Producer& produce) {
                transaction->write(produce);
                *result = catalog_->commit(*transaction);
                catalog_->retirer().apply_retention();
              },
              std::move(late)};
  transaction.reset();  // The job's, so that a failed save's files go when it does.
  const auto outcome = submit(record, std::move(job), feeder, wait);
  warn_of_missing_metrics(metrics);
  return {outcome, result};
}

void Engine::avoid_names(std::set<std::string> names) {
  const auto turn = enter();
  catalog().avoid_names(std::move(names));
}

void Engine::drain(std::optional<Seconds> timeout) {
  if (pid_ == ::getpid()) {
    writer_.drain(timeout);
  }
}

void Engine::tidy() {
  const std::lock_guard turn(turn_);
  if (pid_ == ::getpid() && catalog_ && !unfinished_.empty()) {
    writer_.drain();
    catalog_->retirer().apply_retention();
  }
}

void Engine::warn_of_missing_metrics(const Metrics& metrics) {
  for (const std::string& name : catalog_->naming().metrics()) {
    if (!metrics.contains(name) && missing_metrics_.insert(name).second) {
      warn(compose("the filename {} names the metric {}, which this save lacks; it shows as 'nan'",
                   quote(options_.filename), quote(name)));
    }
  }
}

bool Engine::due(std::int64_t step, bool last) {
  const auto turn = enter();
  position_.check(step);
  if (signals_->arrived()) {
    stopping_ = true;
  }
  const Seconds elapsed = std::chrono::steady_clock::now() - last_save_;
  return last || stopping_ ||
         std::any_of(options_.every.begin(), options_.every.end(), [&](const Every& every) {
           return every.steps > 0 ? step > 0 && step % every.steps == 0 : elapsed >= every.time;
         });
}

bool Engine::is_best(const Metrics& metrics) {
  const std::lock_guard turn(turn_);
  // Before the scan, so that a save that ends meanwhile is seen in one or the other.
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

void Engine::expect_state(std::uint64_t size_bytes) {
  const auto turn = enter();
  writer_.prefault(size_bytes);
}

void Engine::wait(std::optional<Seconds> timeout) {
  if (pid_ == ::getpid()) {
    writer_.drain(timeout);
    writer_.throw_failure();
  }
}

void Engine::shut(std::optional<Seconds> timeout) {
  const std::lock_guard turn(turn_);
  writer_.drain(timeout);
  writer_.release_memory();
  signals_.reset();
  begun_.reset();
  catalog_.reset();
}

void Engine::close(std::optional<Seconds> timeout) {
  if (pid_ == ::getpid()) {
    shut(timeout);
    writer_.throw_failure();
  }
}

}  // namespace waypost
