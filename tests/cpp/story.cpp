#include "story.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "foreign/conventions.hpp"
#include "foreign/import_files.hpp"
#include "format/safetensors/writer.hpp"
#include "io/parallel_write.hpp"
#include "run/files.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

Path new_mount_point() {
  static std::atomic<int> count = 0;
  return "/mount-" + std::to_string(++count);
}

void become_writer(Process& process) {
  if (process.program) {
    return;
  }
  Ledger& ledger = process.ledger;
  if (ledger.settings_damaged == true) {
    ledger.settings_damaged.reset();
  }
  process.program = start_program(process, process.setting.kind);
  const auto is_put_off = [](const std::string& warning) {
    return warning.starts_with("the disk is too full to store the keep rules");
  };
  if (std::ranges::any_of(process.warnings, is_put_off)) {  // A full disk must let a run open.
    return;
  }
  ledger.settings_damaged = false;
  if (process.setting.kind != Setting::Kind::Trainer) {  // A Trainer's rules come with its seals.
    ledger.rules_acknowledged = true;
  }
}

void note_slim_checkpoints(Process& process) {
  Inventory inventory({process.disk, process.folder});
  if (process.ledger.slim && !process.ledger.failed) {
    inventory.rescan();
  }
  for (const Entry& entry : inventory.entries()) {
    process.ledger.attempts.at(static_cast<std::size_t>(entry.record.metrics.at("tag"))).slim =
        entry.record.is_slim();
  }
}

Catalog& catalog_of(Process& process) {
  become_writer(process);
  return *process.program->catalog();
}

// Flips a bit where the file last has these bytes.
void flip_bit_at(Process& process, const Path& path, std::string_view bytes) {
  process.disk.flip_bit(path, read_file(process.disk, path).value().rfind(bytes));
}

// Calls `change` with the chosen checkpoint, if there is one, and its line in the ledger.
void change_from_outside(Process& process, const Selector& which,
                         const std::function<void(RunView&, const Checkpoint&, Attempt&)>& change) {
  if (!process.disk.stat(process.folder, Links::Resolve)) {
    return;
  }
  const auto view_through = [&](FileSystem& fs) {
    return RunView(std::make_shared<detail::Viewer>(Folder{fs, process.folder}));
  };
  RunView view = view_through(process.visitor);
  const auto* step = std::get_if<std::int64_t>(&which);
  // What the visitor has cached must not keep the story from asking for a checkpoint.
  const auto checkpoints = (process.away ? view_through(process.disk) : view).checkpoints();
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
    all.emplace_back(Best(1, "loss", Mode::Min,
                          slim ? std::vector<std::string>{"weights"} : std::vector<std::string>()));
  }
  return all;
}

std::string Ledger::outline() const {
  std::string text = "keep " + std::to_string(last) + (best ? " and best" : "") +
                     (rules_acknowledged ? "" : "?") + (interrupted ? ", interrupted" : "") +
                     (failed ? ", failed" : "");
  text += !journal_damaged ? ", repaired?" : *journal_damaged ? ", damaged journal" : "";
  text += !settings_damaged ? ", reopened?" : *settings_damaged ? ", damaged settings" : "";
  for (const Attempt& each : attempts) {
    text.append("; ").append(each.name).append(each.acknowledged ? " saved" : " saved?");
    text += each.old_file_whole ? " old" : "";
    text += !each.removed ? " removed?" : *each.removed ? " removed" : "";
    text += each.counted_on ? " counted on" : "";
    text += !each.pinned ? " pinned?" : *each.pinned ? " pinned" : "";
    text += each.slim ? " slim" : "";
    text += each.damaged ? " damaged" : "";
    text += !each.late_loss ? "" : each.late_loss_acknowledged ? " reported" : " reported?";
  }
  return text;
}

CatalogOptions Setting::options(const Ledger& ledger) const {
  return {kind == Kind::Run ? kDefaultFilename : "s{step}", has_links ? link("best") : "",
          has_links ? link("latest") : "", collision, ledger.rules()};
}

std::string Setting::link(const std::string& stem) const {
  return kind == Kind::Distributed ? stem : stem + ".pt";
}

Process::Process(FileSystem& seam, SimulatedDisk& beneath, const Setting& use, Ledger& promises)
    : home(use.machines ? network.add_machine(seam, *use.machines) : nullptr),
      away(use.machines ? network.add_machine(seam, *use.machines) : nullptr),
      fs(home ? *home : seam),
      visitor(away ? *away : seam),
      disk(beneath),
      setting(use),
      ledger(promises),
      folder(new_mount_point() / "runs" / "demo") {
  set_warning_handler([this](const std::string& message) { warnings.push_back(message); });
  browse();
}

void Process::browse() {
  if (!home) {
    return;
  }
  const Folder run{disk, folder};
  std::vector<Path> paths = {run.settings(),
                             run.journal(),
                             run.writer(),
                             run.claims(),
                             run.pins(),
                             run.groups(),
                             run.additions(),
                             run.followers(),
                             folder / setting.link("best"),
                             folder / setting.link("latest")};
  for (int number = 1; number <= 4; ++number) {
    paths.push_back(folder / compose("step-{:08}.pt", number));
    paths.push_back(run.pins() / compose("{}.pinned", number));
    paths.push_back(run.pins() / compose("{}.unpinned", number));
  }
  for (SimulatedMachine* machine : {home.get(), away.get()}) {
    machine->browse(disk, folder, paths);
  }
}

Process::~Process() {
  program.reset();
  set_warning_handler({});
}

Action act::open() { return {"open", become_writer}; }

Action act::open(std::int64_t last, bool best) {
  return {"open", [=](Process& process) {
            process.ledger.last = last;
            process.ledger.best = best;
            process.ledger.rules_acknowledged = false;
            process.program.reset();
            become_writer(process);
          }};
}

Action act::keep_best_slim() {
  return {"slim", [](Process& process) { process.ledger.slim = true; }};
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
            } else {
              process.program->save(tag, step, metrics);
            }
            attempt.acknowledged = true;
            note_slim_checkpoints(process);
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
            Catalog& catalog = catalog_of(process);
            const Shape shape = process.setting.shape;
            for (std::size_t tag = 0; tag < process.ledger.attempts.size(); ++tag) {
              Attempt& attempt = process.ledger.attempts[tag];
              const std::string name = attempt.old_file + (shape == Shape::Group ? "s" : "");
              if (attempt.old_file_whole && !attempt.acknowledged &&
                  catalog.inventory().find(name) == nullptr) {
                const Metrics metrics = {{"loss", attempt.loss}, {"tag", static_cast<double>(tag)}};
                waypost::import_files(catalog, {0, metrics, false, {}, shape, name},
                                      {&attempt.old_file, 1});
                attempt.acknowledged = true;
              }
            }
          }};
}

Action act::reopen() {
  return {"open", [](Process& process) {
            Catalog& catalog = catalog_of(process);
            try {
              catalog.release();
              catalog.reacquire();
            } catch (const Error&) {
              process.program.reset();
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
            Catalog& catalog = catalog_of(process);
            Attempt& attempt = process.ledger.attempts.back();
            attempt.removed.reset();
            catalog.retirer().remove({attempt.name});
            attempt.removed = true;
          }};
}

Action act::prune() {
  return {"prune", [](Process& process) {
            Inventory inventory({process.visitor, process.folder}, is_governed_by);
            // A Trainer has no rule with `only`, so that one is given to `prune`.
            std::vector<KeepRule> keep;
            if (process.setting.kind == Setting::Kind::Trainer && process.ledger.slim) {
              keep = {Last(process.ledger.last), Best(1, "loss", Mode::Min, {"model"})};
            }
            for (const Entry& entry : prune_any_folder(inventory, false, keep).slimmed) {
              const auto tag = static_cast<std::size_t>(entry.record.metrics.at("tag"));
              process.ledger.attempts.at(tag).slim = !keep.empty();
            }
          }};
}

Action act::resume() {
  return {"resume", [](Process& process) {
            become_writer(process);
            check_resume(process);
          }};
}

Action act::repair() {
  return {"repair", [](Process& process) {
            const Folder folder{process.visitor, process.folder};
            process.ledger.journal_damaged.reset();
            Journal(folder).repair(MetadataLock(folder));
            process.ledger.journal_damaged = false;
          }};
}

Action act::damage_latest() {
  return {"damage", [](Process& process) {
            Inventory inventory({process.disk, process.folder});
            inventory.rescan();
            const Entry& entry = inventory.entries().back();
            const Path file =
                entry.shape == Shape::File
                    ? process.folder / entry.name
                    : member_path(inventory.folder(), entry, entry.record.members.front());
            const Value state = state_of(process.ledger.attempts.size() - 1);
            const auto weights = state.at("weights").as<Tensor>().elements<float>();
            flip_bit_at(process, file,
                        {reinterpret_cast<const char*>(weights.data()), weights.size_bytes()});
            process.ledger.attempts.back().damaged = true;
          }};
}

Action act::damage_last_report() {
  return {"damage", [](Process& process) {
            const Folder folder{process.disk, process.folder};
            const auto added = folder.list_if_present(folder.additions());
            flip_bit_at(process,
                        added.empty() ? folder.journal() : folder.additions() / added.back(),
                        "loss");
            process.ledger.attempts.back().report_damaged = true;
            process.ledger.journal_damaged = true;
          }};
}

Action act::damage_settings() {
  return {"damage", [](Process& process) {
            flip_bit_at(process, Folder{process.fs, process.folder}.settings(), "filename");
            process.ledger.settings_damaged = true;
          }};
}

Action act::tear_journal() {
  return {"tear", [](Process& process) {
            const Path path = Folder{process.fs, process.folder}.journal();
            const std::string text = read_file(process.disk, path).value();
            write_all(*process.disk.open(path, OpenMode::Update), text.size(),
                      bytes_of(text).first(text.find('\n') / 2), Cache::Use);
          }};
}

}  // namespace waypost
