// The programs of the stories. Each calls the product as its Python class does.
#include <algorithm>

#include "catalog/state/codec.hpp"
#include "foreign/compat_writer.hpp"
#include "foreign/trainer_folder.hpp"
#include "format/pickle/python_values.hpp"
#include "format/safetensors/writer.hpp"
#include "io/parallel_write.hpp"
#include "run/distributed/rank.hpp"
#include "story.hpp"

namespace waypost {
namespace {

// As another library would, without a sync.
void write_text(FileSystem& fs, const Path& path, const std::string& text) {
  write_all(*fs.open(path, OpenMode::Create), 0, bytes_of(text), Cache::Use);
}

void add_notes(FileSystem& fs, Transaction& transaction, const std::string& member,
               std::size_t tag) {
  write_text(fs, transaction.scratch_path_of(member), text_of(tag));
  transaction.adopt(member);
}

Value whole_state(std::size_t tag, const Ledger& ledger) {
  Value state = state_of(tag);
  if (ledger.slim) {
    state.as<Dict>().set("moments", state_of(tag + 1).at("weights"));
  }
  return state;
}

class CatalogProgram final : public Program {
 public:
  explicit CatalogProgram(Process& process)
      : process_(process),
        catalog_(process.fs, process.folder, process.setting.options(process.ledger)) {}

  void save(std::size_t tag, std::int64_t step, const Metrics& metrics) override {
    const Shape shape = process_.setting.shape;
    const auto transaction = catalog_.begin({step, metrics, false, {}, shape});
    const Record& record = transaction->record();
    const auto produce = [&](Sink& sink) {
      Plan plan = plan_torch_file({whole_state(tag, process_.ledger)},
                                  shape == Shape::File ? encode(record) : "");
      stream(plan, sink, nullptr);
    };
    if (shape == Shape::File) {
      transaction->write(produce);
    } else {
      transaction->write("model_" + record.name, produce);
    }
    if (process_.ledger.attempts[tag].members > 1) {
      add_notes(process_.fs, *transaction, "notes_" + record.name, tag);
    }
    catalog_.commit(*transaction);
    catalog_.retirer().apply_retention();
  }

  std::optional<std::size_t> resume() override {
    std::optional<std::size_t> tag;
    Position position(catalog_.inventory());
    Resumer(catalog_, position).resume(Which::Latest, [&](Reader& reader) {
      tag = tag_in(std::move(reader));
    });
    return tag;
  }

  Catalog* catalog() override { return &catalog_; }

 private:
  Process& process_;
  Catalog catalog_;
};

class RunProgram final : public Program {
 public:
  explicit RunProgram(Process& process)
      : ledger_(process.ledger),
        engine_(Engine::open(process.fs, process.folder, {process.ledger.rules()})) {}

  void save(std::size_t tag, std::int64_t step, const Metrics& metrics) override {
    engine_->save(step, metrics, {whole_state(tag, ledger_)}, nullptr, false, true);
    engine_->finish_slimming({});
  }

  std::optional<std::size_t> resume() override {
    std::optional<std::size_t> tag;
    engine_->resume(Which::Latest, [&](Reader& reader) { tag = tag_in(std::move(reader)); });
    return tag;
  }

 private:
  const Ledger& ledger_;
  std::shared_ptr<Engine> engine_;
};

// A team of one, which starts no thread.
class DistributedProgram final : public Program {
 public:
  explicit DistributedProgram(Process& process)
      : ledger_(process.ledger),
        engine_(Engine::open(process.fs, process.folder, options_for(process.ledger))),
        rank_(*engine_, {}) {
    rank_.join(rank_.invite());
  }

  void save(std::size_t tag, std::int64_t step, const Metrics& metrics) override {
    const Value state = whole_state(tag, ledger_);
    List items;
    Dict outline;
    for (const auto& [key, tensor] : state.as<Dict>().entries) {
      items.items.emplace_back(Tuple{
          {key, Tuple{{key}}, tensor, shape_value(tensor.as<Tensor>().shape), shape_value({0})}});
      outline.set(key, '\0' + key.as_string());
    }
    rank_.save(rank_.begin(step, metrics, false), {items, outline, "{}"}, nullptr, true);
    engine_->finish_slimming({});
  }

  std::optional<std::size_t> resume() override {
    std::optional<std::size_t> tag;
    engine_->resume_by_path(Which::Latest,
                            [&](const Path& path) { tag = tag_in(engine_->folder().fs, path); });
    return tag;
  }

 private:
  static RunOptions options_for(const Ledger& ledger) {
    RunOptions options;
    options.keep = ledger.rules();
    options.filename = "step-{step}";
    return options;
  }

  const Ledger& ledger_;
  std::shared_ptr<Engine> engine_;
  Rank rank_;
};

class TrainerProgram final : public Program {
 public:
  explicit TrainerProgram(Process& process)
      : process_(process), folder_(process.fs, process.folder) {}

  void save(std::size_t tag, std::int64_t step, const Metrics& metrics) override {
    Ledger& ledger = process_.ledger;
    ledger.attempts[tag].trainer_folder = "checkpoint-" + std::to_string(step);
    write_in_place(process_.folder / ledger.attempts[tag].trainer_folder, tag, step);
    // A limit above 1 counts the best.
    TrainerSave save{step, metrics, ledger.last + (ledger.best && ledger.last > 1 ? 1 : 0)};
    if (ledger.best) {
      save.best = best_up_to(tag).trainer_folder;
      save.ranking = Best(1, "loss", Mode::Min);
    }
    folder_.seal(save);
    // Only a seal stores rules, and with a best they depend on where that lies.
    ledger.rules_acknowledged = !ledger.best;
  }

  std::optional<std::size_t> resume() override {
    const auto path = newest_sound_trainer_checkpoint(process_.fs, process_.folder);
    return path ? std::optional(tag_in(process_.fs, *path / kWeights)) : std::nullopt;
  }

 private:
  static constexpr const char* kWeights = "shards/model.safetensors";

  // As the Trainer does: under the final names, and with no sync.
  void write_in_place(const Path& path, std::size_t tag, std::int64_t step) const {
    HookedFileSystem careless(process_.fs);
    careless.drops_sync = [](const Path& /*path*/) { return true; };
    careless.make_directory(path);
    careless.make_directory(path / "shards");
    Plan plan = plan_safetensors(state_of(tag));
    write_new_file(careless, path / kWeights, [&](Sink& sink) { stream(plan, sink, nullptr); });
    write_text(careless, path / "trainer_state.json", trainer_state_of(tag, step));
    if (process_.ledger.slim) {
      Plan moments = plan_torch_file({state_of(tag + 1)}, "");
      write_new_file(careless, path / "optimizer.pt",
                     [&](Sink& sink) { stream(moments, sink, nullptr); });
    }
  }

  // The Trainer knows the saves that led to its state, and none of the late metrics.
  const Attempt& best_up_to(std::size_t tag) const {
    const auto& attempts = process_.ledger.attempts;
    const Attempt* best = &attempts[tag];
    for (std::size_t earlier = tag; earlier-- > 0;) {
      const Attempt& each = attempts[earlier];
      if ((each.acknowledged || each.counted_on) && !each.damaged && each.loss <= best->loss) {
        best = &each;
      }
    }
    return *best;
  }

  Process& process_;
  TrainerFolder folder_;
};

// The `Checkpoint` class, which is the folder's writer only during a save.
class CompatProgram final : public Program {
 public:
  explicit CompatProgram(Process& process)
      : process_(process),
        writer_(
            process.fs, process.folder,
            {kDefaultFilename, "", "", Collision::Replace, process.ledger.rules(), convention()}) {
    writer_.catalog().release();
  }

  void save(std::size_t tag, std::int64_t step, const Metrics& metrics) override {
    writer_.catalog().reacquire();
    try {
      save_as_writer(tag, step, metrics);
    } catch (const Error&) {
      writer_.abandon();
      writer_.catalog().release();
      throw;
    }
    writer_.catalog().release();
  }

  // The class loads by name and refuses what is damaged, so falling back is its user's part.
  std::optional<std::size_t> resume() override {
    const auto listed = list_compat_folder(process_.fs, process_.folder, convention()).checkpoints;
    for (auto each = listed.rbegin(); each != listed.rend(); ++each) {
      try {
        if (each->status == EntryStatus::Current) {
          return tag_in(process_.fs, each->files.at(0).path);
        }
      } catch (const DamagedError&) {
        continue;
      }
    }
    return std::nullopt;
  }

 private:
  static Convention convention() { return {"multimodel", Best(1, "score", Mode::Max)}; }

  void save_as_writer(std::size_t tag, std::int64_t step, const Metrics& metrics) {
    const std::string suffix = "s" + std::to_string(step);
    std::set<std::string> tracked = {suffix};
    for (const FolderCheckpoint& each : writer_.checkpoints()) {
      tracked.insert(each.name);
    }
    writer_.confine(std::move(tracked));
    writer_.begin({step, metrics, false, {}, Shape::Group, suffix}, false);
    writer_.write("model_net_" + suffix + ".pth", {state_of(tag)}, nullptr);
    if (process_.ledger.attempts[tag].members > 1) {
      add_notes(process_.fs, writer_.transaction(), "opt_net_" + suffix + ".pth", tag);
    }
    writer_.commit();
  }

  Process& process_;
  CompatWriter writer_;
};

}  // namespace

std::string trainer_state_of(std::size_t tag, std::int64_t step) {
  const std::string number = std::to_string(step);
  return R"({"notes": ")" + text_of(tag) + R"(", "global_step": )" + number +
         R"(, "stateful_callbacks": {"SealCheckpoints": {"step": )" + number + "}}}";
}

std::unique_ptr<Program> start_program(Process& process, Setting::Kind kind) {
  switch (kind) {
    case Setting::Kind::Run:
      return std::make_unique<RunProgram>(process);
    case Setting::Kind::Distributed:
      return std::make_unique<DistributedProgram>(process);
    case Setting::Kind::Trainer:
      return std::make_unique<TrainerProgram>(process);
    case Setting::Kind::Compat:
      return std::make_unique<CompatProgram>(process);
    case Setting::Kind::Catalog:
      return std::make_unique<CatalogProgram>(process);
    case Setting::Kind::File:
      break;
  }
  return nullptr;
}

}  // namespace waypost
