#include "story.hpp"

#include <atomic>
#include <numeric>

#include "catalog/retention/pruner.hpp"
#include "catalog/state/codec.hpp"
#include "foreign/import_files.hpp"
#include "format/safetensors/writer.hpp"
#include "io/parallel_write.hpp"
#include "run/files.hpp"

namespace waypost {
namespace {

Path new_mount_point() {
  static std::atomic<int> count = 0;
  return "/mount-" + std::to_string(++count);
}

void become_writer(Process& process) {
  if (process.engine || process.catalog) {
    return;
  }
  if (process.setting.kind == Setting::Kind::Run) {
    process.engine = Engine::open(process.fs, process.folder, {process.ledger.rules()});
  } else if (process.setting.kind == Setting::Kind::Catalog) {
    process.catalog.emplace(process.fs, process.folder, process.setting.options(process.ledger));
  }
  process.ledger.rules_acknowledged = true;
}

void commit_to_catalog(Process& process, std::size_t tag, std::int64_t step,
                       const Metrics& metrics) {
  const Shape shape = process.setting.shape;
  const auto transaction = process.catalog.value().begin({step, metrics, false, {}, shape});
  const Record& record = transaction->record();
  const auto produce = [&](Sink& sink) {
    Plan plan = plan_torch_file({state_of(tag)}, shape == Shape::File ? encode(record) : "");
    stream(plan, sink, nullptr);
  };
  if (shape == Shape::File) {
    transaction->write(produce);
  } else {
    transaction->write("model_" + record.name, produce);
  }
  if (process.ledger.attempts[tag].members > 1) {  // From another writer, which does not sync.
    const std::string member = "notes_" + record.name;
    write_all(*process.fs.open(transaction->staging_path(member), OpenMode::Create), 0,
              bytes_of(text_of(tag)), Cache::Use);
    transaction->adopt(member);
  }
  process.catalog->commit(*transaction);
  process.catalog->retirer().apply_retention();
}

// Calls `change` with the chosen checkpoint, if there is one, and its line in the ledger.
void change_from_outside(Process& process, const Selector& which,
                         const std::function<void(RunView&, const Checkpoint&, Attempt&)>& change) {
  if (!process.fs.stat(process.folder, Follow::Yes)) {
    return;
  }
  RunView view(std::make_shared<detail::Viewer>(Folder{process.fs, process.folder}));
  const auto* step = std::get_if<std::int64_t>(&which);
  const auto checkpoints = view.checkpoints();
  for (auto each = checkpoints.rbegin(); each != checkpoints.rend(); ++each) {
    if (step == nullptr || each->step == *step) {
      Attempt& attempt =
          process.ledger.attempts.at(static_cast<std::size_t>(each->metrics.at("tag")));
      change(view, *each, attempt);
      return;
    }
  }
}

}  // namespace

Value state_of(std::size_t tag) {
  // Sizes differ, so that a disk's outline tells one save from another under the same name.
  Tensor weights = Tensor::zeros(DType::Float32, {static_cast<std::int64_t>(64 * (tag + 1))});
  std::iota(weights.elements<float>().begin(), weights.elements<float>().end(),
            static_cast<float>(tag));
  return Dict{{"weights", weights}};
}

std::string text_of(std::size_t tag) { return "notes on " + std::string(tag + 1, '#'); }

std::vector<KeepRule> Ledger::rules() const {
  std::vector<KeepRule> all;
  if (last > 0) {
    all.emplace_back(Last(last));
  }
  if (best) {
    all.emplace_back(Best(1, "loss", Mode::Min));
  }
  return all;
}

std::string Ledger::outline() const {
  std::string text = "keep " + std::to_string(last) + (best ? " and best" : "") +
                     (rules_acknowledged ? "" : "?") + (interrupted ? ", interrupted" : "") +
                     (failed ? ", failed" : "");
  for (const Attempt& each : attempts) {
    text.append("; ").append(each.name).append(each.acknowledged ? " saved" : " saved?");
    text += each.old_file_whole ? " old" : "";
    text += !each.removed ? " removed?" : *each.removed ? " removed" : "";
    text += each.counted_on ? " counted on" : "";
    text += !each.pinned ? " pinned?" : *each.pinned ? " pinned" : "";
    text += !each.late_loss ? "" : each.late_loss_acknowledged ? " reported" : " reported?";
  }
  return text;
}

CatalogOptions Setting::options(const Ledger& ledger) const {
  return {kind == Kind::Run ? kDefaultFilename : "s{step}", has_links ? "best.pt" : "",
          has_links ? "latest.pt" : "", collision, ledger.rules()};
}

Process::Process(FileSystem& disk, const Setting& use, Ledger& promises)
    : fs(disk), setting(use), ledger(promises), folder(new_mount_point() / "runs" / "demo") {}

Action act::open() { return {"open", become_writer}; }

Action act::open(std::int64_t last, bool best) {
  return {"open", [=](Process& process) {
            process.ledger.last = last;
            process.ledger.best = best;
            process.ledger.rules_acknowledged = false;
            process.engine.reset();
            process.catalog.reset();
            become_writer(process);
          }};
}

Action act::save(std::int64_t step, double loss, std::size_t members) {
  return {"save", [=](Process& process) {
            become_writer(process);
            const Setting& setting = process.setting;
            auto& attempts = process.ledger.attempts;
            const std::size_t tag = attempts.size();
            Attempt& attempt = attempts.emplace_back();
            attempt.name =
                setting.collision == Collision::Replace ? "s" + std::to_string(step) : "";
            attempt.loss = loss;
            attempt.members = setting.shape == Shape::File ? 0 : members;
            const Metrics metrics = {{"loss", loss}, {"tag", static_cast<double>(tag)}};
            if (setting.kind == Setting::Kind::File) {
              save_file(process.fs, state_of(tag), process.folder / kPlainFile, nullptr);
            } else if (process.engine) {
              process.engine->save(step, metrics, {state_of(tag)}, nullptr, false, true);
            } else {
              commit_to_catalog(process, tag, step, metrics);
            }
            attempt.acknowledged = true;
          }};
}

Action act::pin(const Selector& which, bool pinned) {
  return {"pin", [=](Process& process) {
            change_from_outside(process, which,
                                [&](RunView& view, const Checkpoint& chosen, Attempt& attempt) {
                                  attempt.pinned.reset();
                                  pinned ? view.pin(chosen) : view.unpin(chosen);
                                  attempt.pinned = pinned;
                                  attempt.counted_on = true;
                                });
          }};
}

Action act::report(const Selector& which, double loss) {
  return {"report", [=](Process& process) {
            change_from_outside(process, which,
                                [&](RunView& view, const Checkpoint& chosen, Attempt& attempt) {
                                  attempt.late_loss = loss;
                                  view.report(chosen, {{"loss", loss}});
                                  attempt.late_loss_acknowledged = true;
                                });
          }};
}

Action act::leave_old_file(bool synced) {
  return {"leave", [=](Process& process) {
            const std::size_t tag = process.ledger.attempts.size();
            Attempt& attempt = process.ledger.attempts.emplace_back();
            attempt.members = 1;
            attempt.old_file = "old" + std::to_string(tag);
            HookedFileSystem careless(process.fs);
            careless.drops_sync = [=](const Path& /*path*/) { return !synced; };
            Plan plan = plan_safetensors(state_of(tag));
            write_new_file(careless, process.folder / attempt.old_file,
                           [&](Sink& sink) { stream(plan, sink, nullptr); });
            attempt.old_file_whole = true;
            attempt.old_file_synced = synced;
          }};
}

Action act::import_files() {
  return {"import", [](Process& process) {
            become_writer(process);
            const Shape shape = process.setting.shape;
            for (std::size_t tag = 0; tag < process.ledger.attempts.size(); ++tag) {
              Attempt& attempt = process.ledger.attempts[tag];
              const std::string name = attempt.old_file + (shape == Shape::Group ? "s" : "");
              if (attempt.old_file_whole && !attempt.acknowledged &&
                  process.catalog.value().inventory().find(name) == nullptr) {
                const Metrics metrics = {{"loss", attempt.loss}, {"tag", static_cast<double>(tag)}};
                waypost::import_files(process.catalog.value(), {0, metrics, false, {}, shape, name},
                                      {&attempt.old_file, 1});
                attempt.acknowledged = true;
              }
            }
          }};
}

Action act::reopen() {
  return {"open", [](Process& process) {
            become_writer(process);
            try {
              process.catalog.value().release();
              process.catalog.value().reacquire();
            } catch (const Error&) {
              process.catalog.reset();
              throw;
            }
          }};
}

Action act::make_folder() {
  return {"mkdir", [](Process& process) {
            for (const Path& each : {process.folder.parent_path(), process.folder}) {
              process.fs.make_directory(each);
            }
          }};
}

Action act::give_up() {
  return {"give up", [](Process& process) {
            process.fs.remove(Folder{process.fs, process.folder}.writer());
          }};
}

Action act::remove_latest() {
  return {"remove", [](Process& process) {
            become_writer(process);
            Attempt& attempt = process.ledger.attempts.back();
            attempt.removed.reset();
            process.catalog.value().retirer().remove({attempt.name});
            attempt.removed = true;
          }};
}

Action act::prune() {
  return {"prune", [](Process& process) {
            Inventory inventory({process.fs, process.folder});
            waypost::prune(inventory, false);
          }};
}

}  // namespace waypost
