// The C++ Run: an Engine, and objects that are tracked through callbacks.
#include "waypost/run.hpp"

#include <algorithm>

#include "run/engine.hpp"
#include "run/info.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

struct Tracked {
  std::string name;
  std::function<Value()> save;
  std::function<void(const Value&)> restore;
  std::function<void(const Value&)> check;
  std::function<std::vector<std::string>()> trained;
};

// Tells the meter how long it has lived.
class Blocked {
 public:
  explicit Blocked(Engine& engine) : meter_(engine.meter()) {}
  Blocked(const Blocked&) = delete;
  Blocked& operator=(const Blocked&) = delete;
  ~Blocked() { meter_.note_blocked(std::chrono::steady_clock::now() - start_); }

 private:
  CostMeter& meter_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

void add_trained(const Tracked& tracked, const Value& state, std::vector<std::string>& paths) {
  if (tracked.trained) {
    for (const std::string& key : tracked.trained()) {
      paths.push_back(tracked.name + "." + key);
    }
  } else if (state.kind() == Kind::Dict && state.as<Dict>().find("param_groups") != nullptr) {
    paths.push_back(tracked.name + ".state");
  } else if (tracked.name == "model") {
    paths.push_back(tracked.name);
  }
}

bool contains(const std::vector<std::string>& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Those of `wanted` that the file holds.
std::vector<const Tracked*> present_in(const Reader& reader, std::vector<const Tracked*> wanted,
                                       bool strict) {
  const auto* entries = reader.root().get_if<Dict>();
  std::vector<std::string> missing;
  std::erase_if(wanted, [&](const Tracked* each) {
    const bool absent = entries == nullptr || entries->find(each->name) == nullptr;
    if (absent) {
      missing.push_back(each->name);
    }
    return absent;
  });
  if (!missing.empty() && (strict || wanted.empty())) {
    fail<MismatchError>(
        "{} has no entry for {}; it has {}. Name what is new in `skip`", reader.name(),
        quote_some(missing),
        quote_some(entries == nullptr ? std::vector<std::string>() : key_texts(*entries)));
  }
  return wanted;
}

void restore_all(Reader& reader, const std::vector<const Tracked*>& objects) {
  std::vector<std::string> names(objects.size());
  std::transform(objects.begin(), objects.end(), names.begin(), std::mem_fn(&Tracked::name));
  reader.select(names);
  const Value saved = std::move(reader).load();
  for (const Tracked* each : objects) {
    if (each->check) {
      each->check(saved.at(each->name));
    }
  }
  std::vector<Value> before;
  try {
    for (const Tracked* each : objects) {
      before.push_back(deep_copy(each->save()));
      each->restore(saved.at(each->name));
    }
  } catch (...) {
    for (std::size_t i = before.size(); i-- > 0;) {
      objects[i]->restore(before[i]);
    }
    throw;
  }
}

}  // namespace

struct Run::State {
  RunInfo info;  // It comes first, so that a wrong config is refused before the folder is made.
  std::shared_ptr<Engine> engine;
  std::vector<Tracked> tracked{};
  std::set<std::string> names{};

  std::vector<const Tracked*> choose(const ResumeOptions& options) const {
    for (const auto& listed : {options.only.value_or(std::vector<std::string>()), options.skip}) {
      for (const std::string& name : listed) {
        if (!names.contains(name)) {
          fail<UsageError>("`only` or `skip` names {}, which is not tracked", quote(name));
        }
      }
    }
    std::vector<const Tracked*> chosen;
    for (const Tracked& each : tracked) {
      if ((!options.only || contains(*options.only, each.name)) &&
          !contains(options.skip, each.name)) {
        chosen.push_back(&each);
      }
    }
    return chosen;
  }
};

Run::Run(const Path& path, const RunOptions& options)
    : Run(std::make_unique<State>(State{RunInfo(options.config, {}, {"."}),
                                        Engine::open(real_file_system(), path, options)})) {}

Run::Run(std::unique_ptr<State> state) : RunView(state->engine->view()), state_(std::move(state)) {}

Run::Run(Run&&) noexcept = default;
Run& Run::operator=(Run&&) noexcept = default;
Run::~Run() = default;

void Run::track(std::string name, std::function<Value()> save,
                std::function<void(const Value&)> restore, std::function<void(const Value&)> check,
                std::function<std::vector<std::string>()> trained) {
  check_entry_name(name, state_->names);
  if (!save || !restore) {
    fail<UsageError>("tracking {} needs both a save and a restore callback", quote(name));
  }
  state_->names.insert(name);
  state_->tracked.push_back(
      {std::move(name), std::move(save), std::move(restore), std::move(check), std::move(trained)});
}

Pending<Checkpoint> Run::save(std::int64_t step, const Metrics& metrics,
                              const SaveOptions& options) {
  const Blocked blocked(*state_->engine);
  state_->engine->check_save(step);
  Dict entries;
  std::vector<std::string> trained;
  for (const Tracked& each : state_->tracked) {
    entries.entries.emplace_back(each.name, each.save());
    add_trained(each, entries.entries.back().second, trained);
  }
  for (const Dict::Entry& extra : options.state.entries) {
    check_entry_name(key_text(extra.first), state_->names);
    entries.entries.push_back(extra);
  }
  return state_->engine->save(step, metrics,
                              {std::move(entries), "", state_->info.stored(), std::move(trained)},
                              nullptr, options.pin, options.wait);
}

std::optional<Checkpoint> Run::resume(const Selector& source, const ResumeOptions& options) {
  const std::vector<const Tracked*> wanted = state_->choose(options);
  std::optional<std::string> changes;
  auto checkpoint = state_->engine->resume(source, [&](Reader& reader) {
    changes = state_->info.config_changes(reader.index());
    restore_all(reader, present_in(reader, wanted, options.strict));
  });
  if (changes) {
    warn(*changes);
  }
  if (!checkpoint && options.init) {
    Reader reader(real_file_system(), *options.init, Check::WhatIsRead);
    restore_all(reader, present_in(reader, wanted, false));
  }
  return checkpoint;
}

Checkpoint Run::rewind(const Selector& checkpoint) { return state_->engine->rewind(checkpoint); }

bool Run::due(std::int64_t step, bool last) { return state_->engine->due(step, last); }

bool Run::stopping() const { return state_->engine->stopping(); }

std::int64_t Run::step() const { return state_->engine->step(); }

bool Run::is_best(const Metrics& metrics) const { return state_->engine->is_best(metrics); }

Stats Run::stats() const { return state_->engine->meter().stats(); }

void Run::wait(std::optional<Seconds> timeout) {
  const Blocked blocked(*state_->engine);
  state_->engine->wait(timeout);
}

void Run::close(std::optional<Seconds> timeout) { state_->engine->close(timeout); }

}  // namespace waypost
