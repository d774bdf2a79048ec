#include "ops/drill/diagnosis.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <string_view>
#include <utility>

#include "ops/drill/entries.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

constexpr const char* kUseBatches =
    "Loop over waypost.Batches(loader) and track it, so that its position is saved.";
constexpr const char* kPrefetched =
    "The loop probably holds a prefetched batch: one that was fetched before the save and not yet "
    "trained on, so a restart skips it. Fetch each batch at the start of its own step, or track "
    "the pending batch too.";
constexpr const char* kOrPrefetched =
    "If the loop prefetches a batch, fetch each at the start of its own step instead, or track the "
    "pending one.";
constexpr const char* kAfterSave =
    "The loop may do something after save() in the same step, which a restart skips: it validates, "
    "samples, or updates an average. Make save() the last thing in a step.";
constexpr const char* kOwnState =
    "The position in the data is right, so the dataset, a transform or collate_fn may keep state "
    "of its own, such as a counter, a cache, or a generator that Batches cannot reach. Have it "
    "draw from the global generators, and take the epoch from set_epoch.";
constexpr const char* kStartingWeights =
    "Load starting weights before resume() or, for a torch model, pass them as resume(init=...).";
constexpr const char* kMode =
    "If the loop calls model.eval(), check that it calls model.train() again. No checkpoint holds "
    "the mode, so otherwise only the restarted job trains with dropout and batch statistics.";

using Changes = std::vector<Change>;

Changes with_role(Changes changes, Role role) {
  std::erase_if(changes, [&](const Change& change) { return role_of(change) != role; });
  return changes;
}

// Names entries by the generator or the tracked object that holds them, unless there is only one.
std::string owners_text(const Changes& changes) {
  std::vector<std::string> names;
  for (const Change& change : changes) {
    std::string name = role_of(change) == Role::GlobalGenerator ? generator_name(change.key)
                       : changes.size() == 1 || role_of(change) == Role::Metric
                           ? change.key
                           : top_name(change.key);
    if (std::ranges::find(names, name) == names.end()) {
      names.push_back(std::move(name));
    }
  }
  return quote_some(names);
}

// The entries in which two checkpoints differ. Every entry differs from a checkpoint that is
// absent.
class Differing {
 public:
  Differing(const std::optional<Path>& before, const Path& after) : is_absent_(!before) {
    if (before) {
      changes_ = compare_checkpoints(*before, after);
    }
    for (const Change& change : changes_) {
      keys_.insert(change.key);
    }
  }

  const Changes& changes() const { return changes_; }
  // Whether the two checkpoints agree in all of these entries, and there is at least one.
  bool agree_in(const Changes& entries) const {
    return !is_absent_ && !entries.empty() &&
           std::ranges::none_of(entries,
                                [&](const Change& each) { return keys_.contains(each.key); });
  }

 private:
  bool is_absent_;
  Changes changes_;
  std::set<std::string> keys_;
};

// Looks at the causes in the order in which one brings on the others: other random numbers or other
// data change the update, which changes the weights, which change the metrics.
class Diagnosis {
 public:
  explicit Diagnosis(const Divergence& divergence)
      : divergence_(divergence),
        outline_(outline_of_checkpoint(divergence.unbroken)),
        from_first_(divergence.first, divergence.restarted),
        from_previous_(divergence.previous, divergence.restarted),
        // A batch that was skipped at the restart would have shown at once.
        from_next_(divergence.is_delayed ? std::nullopt : divergence.next, divergence.restarted),
        unbroken_step_(divergence.previous, divergence.unbroken) {}

  Causes run() && {
    check_state_entries();
    check_global_generators();
    check_data();
    check_learning_rate();
    check_skipped_update();
    if (causes_.empty()) {
      check_plain_values();
      check_weights();
    }
    if (causes_.empty()) {
      check_metrics();
    }
    check_timing();
    return std::move(causes_);
  }

 private:
  Changes differing(Role role) const { return with_role(divergence_.changes, role); }

  bool has_entry(std::string_view part) const {
    return std::ranges::any_of(outline_.values, [&](const auto& entry) {
      return entry.first.find(part) != std::string::npos;
    });
  }

  bool has_batches() const { return has_entry(".ends_epoch"); }

  // An entry of `state=` that merely follows from the others differs whenever they do, so it is
  // blamed only if it has started over, or if nothing that is tracked differs.
  void check_state_entries() {
    Changes passed;
    bool tracked_differs = false;
    for (const Change& change : divergence_.changes) {
      if (outline_.passed_as_state.contains(top_name(change.key))) {
        passed.push_back(change);
      } else if (role_of(change) != Role::Metric) {
        tracked_differs = true;
      }
    }
    if (!passed.empty() && (!tracked_differs || from_first_.agree_in(passed))) {
      causes_.push_back(
          compose("{} is passed to save() as state, which resume() does not restore. Read it back "
                  "from the checkpoint that resume() returns, or keep it in a tracked dict. If the "
                  "job does that already, the value is computed from something else that is not "
                  "tracked.",
                  owners_text(passed)));
    }
  }

  void check_global_generators() {
    const Changes changes = differing(Role::GlobalGenerator);
    if (changes.empty()) {
      return;
    }
    const std::string lead = "The global random generator " + owners_text(changes);
    if (unbroken_step_.agree_in(changes)) {
      const std::string usual =
          has_batches()
              ? kMode
              : compose(
                    "Usually the job has begun a new pass over its data: a plain DataLoader draws "
                    "a seed, shuffles anew and starts at its first batch. {}",
                    kUseBatches);
      causes_.push_back(
          compose("{} changed after the restart, in a step in which the unbroken job leaves it "
                  "alone. {} Or the job seeds the generator, or builds something random, after "
                  "resume(); do that before.",
                  lead, usual));
    } else if (from_first_.agree_in(changes)) {
      causes_.push_back(compose(
          "{} is back where it was at the first save. The job seeds it again after resume(), which "
          "undoes the restore, or resume() skips 'rng'. Seed before resume(), and take 'rng' out "
          "of skip.",
          lead));
    } else if (from_next_.agree_in(changes)) {
      causes_.push_back(compose("{} is one step ahead. {}", lead, kPrefetched));
    } else {
      Causes found = {compose("Something may draw from it once after resume(). Move a call to "
                              "seed, or a first evaluation, before resume(). {}",
                              kOrPrefetched),
                      kAfterSave};
      if (has_batches()) {
        std::swap(found[0], found[1]);
      } else {
        found[0] += compose(" A plain DataLoader shuffles anew. {}", kUseBatches);
      }
      causes_.push_back(compose("{} was restored, and then used differently. {}", lead, found[0]));
      causes_.push_back(found[1]);
      causes_.emplace_back(kMode);
    }
  }

  void check_data() {
    // These two entries of a Batches describe the data, and not the place in it.
    const auto is_about_data = [](const Change& change) {
      return change.key.ends_with(".checksum") ||
             change.key.find(".snapshots.") != std::string::npos;
    };
    if (const Changes changes = differing(Role::DataPosition);
        !changes.empty() && std::ranges::all_of(changes, is_about_data)) {
      causes_.push_back(
          compose("The loader gives other batches after a restart. {} Give each shuffle a seed, "
                  "and build the sampler as before. If an iterable dataset has a state_dict that "
                  "leaves something out, set that to None, so that it is replayed.",
                  kOwnState));
    } else if (from_next_.agree_in(changes)) {
      causes_.push_back(compose("The position in the data, {}, is one step ahead. {}",
                                owners_text(changes), kPrefetched));
    } else if (!changes.empty()) {
      causes_.push_back(compose(
          "The position in the data, {}, differs. After resume() the job sets it anew, works the "
          "epoch out from the step, or takes a batch ahead of the loop (a prefetched batch). Let "
          "one tracked object, such as waypost.Batches(loader), count both epochs and batches.",
          owners_text(changes)));
    }
    if (const Changes changes = differing(Role::Generator); from_next_.agree_in(changes)) {
      causes_.push_back(
          compose("The generator {} is one step ahead. {}", owners_text(changes), kPrefetched));
    } else if (!changes.empty()) {
      causes_.push_back(
          compose("The generator {} differs. After resume() the job seeds it again, or draws from "
                  "it outside a step, as for a new shuffle. Move that before resume(), or track "
                  "what was drawn. {}",
                  owners_text(changes), kOrPrefetched));
      causes_.emplace_back(kAfterSave);
    }
  }

  void check_learning_rate() {
    const Changes changes = differing(Role::LearningRate);
    if (changes.empty()) {
      return;
    }
    causes_.push_back(compose(
        "The learning rate or its schedule differs, first in {}. {}", quote(changes.front().key),
        has_entry(".last_epoch")
            ? "A scheduler is tracked, so the job steps or rebuilds it after resume(), steps it "
              "after the save, or has a second one that is not tracked. Build and track every "
              "scheduler before resume(), and step it before save()."
            : "No scheduler is in the checkpoint, so a restart begins the schedule again. Track "
              "it, as in run.track(scheduler=scheduler), or compute the rate from the step."));
  }

  void check_skipped_update() {
    const Changes weights = differing(Role::Weights);
    // After the first restart, weights that stood still look like weights that started over.
    const bool stood_still = from_previous_.agree_in(weights) && !from_first_.agree_in(weights);
    if (!differing(Role::OptimizerCount).empty() || stood_still ||
        unbroken_step_.agree_in(weights)) {
      causes_.emplace_back(
          "Only one of the two jobs updated the weights at this step, or the optimizer counts its "
          "steps anew. What decides on an update is probably not tracked: a GradScaler, whose "
          "scale starts over, or a counter, as for gradient accumulation or a target network. "
          "Track it, or decide by the step.");
    }
  }

  void check_plain_values() {
    Changes changes = differing(Role::Other);
    std::ranges::copy(differing(Role::Clock), std::back_inserter(changes));
    const bool weights_differ = !differing(Role::Weights).empty();
    if (from_first_.agree_in(changes)) {
      causes_.push_back(compose(
          "{} has the value that it had at the first save, so it starts over at a restart. "
          "It is set again after resume(), or copied from a counter or other variable that "
          "is not tracked. Set it before resume(), or keep that variable in a tracked dict.",
          owners_text(changes)));
    } else if (!changes.empty() && !weights_differ) {
      causes_.push_back(
          compose("The difference is in {}, and in no floating-point tensor. The value is changed "
                  "after resume() or after the save, or is computed from something that is not "
                  "tracked: a counter, a generator, or the position in the data. Change it only in "
                  "a step, before save(), and track what it comes from. If it is meant to differ, "
                  "name it in --ignore.",
                  owners_text(changes)));
    }
  }

  void check_weights() {
    const Changes weights = differing(Role::Weights);
    const Changes moments = differing(Role::OptimizerState);
    if (weights.empty() && moments.empty()) {
      return;
    }
    const Changes& changes = weights.empty() ? moments : weights;
    std::set<std::string> owners;
    for (const Change& change : changes) {
      owners.insert(top_name(change.key));
    }
    Changes trained_alike = with_role(unbroken_step_.changes(), Role::Weights);
    std::erase_if(trained_alike,
                  [&](const Change& change) { return owners.contains(top_name(change.key)); });
    const bool is_main_model = std::ranges::any_of(owners, [](const std::string& name) {
      return has_word(name, {"model", "weights", "params", "net", "network"}) &&
             !has_word(name, {"ema", "average", "averaged", "avg", "swa", "target", "teacher"});
    });

    if (from_first_.agree_in(weights)) {
      causes_.push_back(compose(
          "The values in {} are those of the first save. Either the job initializes or loads them "
          "again after resume(), or it skipped the update, because a GradScaler or a counter is "
          "not tracked. {}",
          owners_text(weights), kStartingWeights));
    } else if (!trained_alike.empty() && moments.empty() && !is_main_model) {
      causes_.push_back(compose(
          "Training went the same way in {1}, but not in {0}. If that is an average (EMA) "
          "or a copy of the weights, then it is made anew after resume(), or its counter "
          "or decay is not tracked. Make it before resume(), and track the object that updates it.",
          owners_text(changes), owners_text(trained_alike)));
    } else if (has_entry("rng.torch") && !has_entry(".param_groups.") &&
               (has_same_loss() || differing(Role::Metric).empty())) {
      causes_.emplace_back(
          "No torch optimizer is in the checkpoint, so its momentum starts over at a restart. "
          "Track it, as in run.track(optimizer=optimizer).");
      causes_.push_back(other_data());
    } else if (has_same_loss()) {
      causes_.push_back("The loss is the same, so the step probably saw the same data. " +
                        other_update());
    } else {
      causes_.push_back(other_data());
      causes_.push_back("Or the data is right, and the update is not. " + other_update());
    }
    causes_.emplace_back(kAfterSave);
    if (has_entry("rng.torch")) {
      causes_.emplace_back(kMode);
    }
  }

  // Only a metric that changes from save to save says anything about the data.
  bool has_same_loss() const {
    const Changes differing_metrics = differing(Role::Metric);
    return std::ranges::any_of(
        with_role(unbroken_step_.changes(), Role::Metric), [&](const Change& metric) {
          return has_word(metric.key, {"loss"}) &&
                 std::ranges::find(differing_metrics, metric.key, &Change::key) ==
                     differing_metrics.end() &&
                 !divergence_.noise.covers(metric);
        });
  }

  std::string other_data() const {
    if (has_batches()) {
      return compose(
          "The step probably trained on other data, or with noise from a generator that is not "
          "tracked. {}",
          kOwnState);
    }
    return compose(
        "The step probably trained on other data, from a source that is not tracked: a generator "
        "of the job's own, an iterator or DataLoader that starts over, an epoch that is counted "
        "from 0 or worked out from the step, or a prefetched batch. Track each generator. {}",
        kUseBatches);
  }

  static std::string other_update() {
    return "Something that shapes the update is not tracked: a scheduler, momentum, a GradScaler, "
           "an average (EMA), a counter, or gradients that were still being accumulated. Pass it "
           "to run.track().";
  }

  void check_metrics() {
    causes_.push_back(compose(
        "The difference is only in {}, and all tracked state is the same. The metric comes from "
        "something that is not tracked: an average of the weights (EMA), a running mean, a "
        "counter, a best value so far, or the model itself. Pass an object to run.track(), and "
        "keep a number in a tracked dict.",
        owners_text(divergence_.changes)));
  }

  void check_timing() {
    if (divergence_.is_delayed) {
      causes_.insert(causes_.begin(),
                     "The job goes on correctly after a restart, and goes wrong later. Look for "
                     "something that a resume sets up for one epoch and that lasts into the next, "
                     "such as a number of batches to skip, or for a counter that starts over.");
    } else if (divergence_.exact_restarts > 0) {
      causes_.push_back(compose(
          "Only some restarts go wrong: the first {} exact. So look at what changes around this "
          "step: the end of an epoch, an epoch that is counted from 0 or worked out from the step, "
          "a schedule's milestone, or a counter that reaches its limit.",
          divergence_.exact_restarts == 1 ? "was"
                                          : compose("{} were", divergence_.exact_restarts)));
    }
  }

  const Divergence& divergence_;
  const Outline outline_;
  // These three compare the restarted job's checkpoint with others of the unbroken job.
  const Differing from_first_;
  const Differing from_previous_;
  const Differing from_next_;
  const Differing unbroken_step_;  // What the unbroken job changed since its previous save.
  Causes causes_;
};

}  // namespace

Causes explain_divergence(const Divergence& divergence) { return Diagnosis(divergence).run(); }

Causes explain_unrepeated(const std::vector<Change>& changes) {
  const Changes generators = with_role(changes, Role::GlobalGenerator);
  return {
      "Seed every generator before the job builds its model and data: random.seed(0), "
      "numpy.random.seed(0), torch.manual_seed(0), and any of its own, as in "
      "numpy.random.default_rng(0)." +
          (generators.empty() ? "" : compose(" Not seeded now: {}.", owners_text(generators))),
      "If all are seeded: give a seed to any library that seeds itself, as webdataset does; on a "
      "GPU, call torch.use_deterministic_algorithms(True); set PYTHONHASHSEED=0 if an order comes "
      "from a set; and check that the job reads neither the clock nor a file that its last start "
      "wrote."};
}

std::optional<std::string> explain_missed_resume(const Event* resume, std::int64_t last_step) {
  if (resume == nullptr) {
    return "The restarted job did not call resume(). Call run.resume() after run.track() at every "
           "start; in a new run it does nothing. If the job first looks for a file such as "
           "latest.pt itself, it looked in the real folder, which a drill does not write: drop "
           "that check, or look in run.path. If a flag turns resuming on, add it to the command.";
  }
  if (resume->path.parent_path() != resume->run) {
    return compose(
        "The restarted job resumed from {}, and not from its own newest checkpoint. Call resume() "
        "without a source. {}",
        resume->path.empty() ? "nothing" : quote_path(resume->path), kStartingWeights);
  }
  if (resume->step != last_step) {
    return compose(
        "The restarted job resumed from step {}, although it had saved step {}. Call resume() "
        "without a source, which takes the newest checkpoint.",
        resume->step, last_step);
  }
  return std::nullopt;
}

std::string explain_wrong_step(std::int64_t last_step, std::int64_t step) {
  return compose(
      "The loop {}: its range is off by one, or does not come from run.step. After resume(), "
      "run.step is the step that is already done, here {}, so write `for step in range(run.step + "
      "1, steps + 1)`.{}",
      step <= last_step ? "repeats a step" : "goes on at the wrong step", last_step,
      step == 0           ? " To save before the first step, do so only `if run.latest is None`."
      : step <= last_step ? ""
                          : " If the job saves by a counter of its own, use run.due(step).");
}

}  // namespace waypost::drill
