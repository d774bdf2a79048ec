#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "loading.hpp"
#include "rules.hpp"
#include "run/drill/job.hpp"
#include "run/engine.hpp"
#include "run/info.hpp"
#include "snapshot.hpp"

namespace waypost::bindings {
namespace {

std::shared_ptr<Engine> open_engine(const Path& path, const KeepRules& keep,
                                    std::vector<Every> every, const Overhead* overhead,
                                    const nb::bytes& filename, std::vector<int> stop_on,
                                    std::optional<std::uint64_t> max_staging_bytes,
                                    bool is_writer) {
  RunOptions options{{},
                     std::move(every),
                     {filename.c_str(), filename.size()},
                     std::move(stop_on),
                     max_staging_bytes};
  options.keep = to_rules(keep);
  options.overhead = overhead == nullptr ? std::nullopt : std::optional(*overhead);
  const Unlocked unlocked(Unlocked::Warnings::Meanwhile);
  return destroyed_without_gil(Engine::open(real_file_system(), path, options, is_writer));
}

std::optional<Checkpoint> resume(Engine& engine, const Selector& source,
                                 const Callback<void(Loader)>& restore) {
  return engine.resume(source, [&](Reader& reader) {
    const nb::gil_scoped_acquire gil;
    const nb::object loader = nb::cast(destroyed_without_gil(Loader(std::move(reader))));
    try {
      restore(loader);
    } catch (const nb::python_error& error) {
      if (error.matches(nb::module_::import_("waypost._errors").attr("DamagedError"))) {
        nb::cast<const Loader&>(loader).rethrow_damage();
      }
      throw;
    }
  });
}

void bind_late_copy(nb::module_& module) {
  module.attr("LEAST_LATE_BYTES") = LateCopy::kLeastBytes;
  nb::class_<Overlapped>(module, "LateCopy")
      .def(
          "__init__",
          [](Overlapped* self, const std::vector<std::pair<std::uintptr_t, std::size_t>>& offered) {
            std::vector<LateCopy::Region> regions;
            regions.reserve(offered.size());
            for (const auto& [address, size_bytes] : offered) {
              regions.emplace_back(to_pointer(address), size_bytes);
            }
            new (self) Overlapped{std::make_shared<LateCopy>(std::move(regions))};
          })
      .def(
          "run", [](Overlapped& self) { self.copy->run(); }, WithoutGil())
      .def("hurry", [](Overlapped& self) { self.copy->hurry(); })
      .def("finish", [](Overlapped& self, const std::vector<std::uintptr_t>& changed,
                        const Snapshot& snapshot) {
        LateCopy::Starts starts(changed.size());
        std::transform(changed.begin(), changed.end(), starts.begin(), to_pointer);
        ListOf<int> culprits;
        for (const std::byte* start : self.copy->finish(starts, snapshot.root())) {
          culprits.append(reinterpret_cast<std::uintptr_t>(start));
        }
        return culprits;
      });
}

void bind_info(nb::module_& module) {
  nb::class_<RunInfo>(module, "RunInfo")
      .def(
          "__init__",
          [](RunInfo* self, const Snapshot& given, const std::vector<Path>& code_folders) {
            const Value& root = given.root();
            new (self) RunInfo(root.at("config"), root.at("versions").as<Dict>(), code_folders);
          },
          WithoutGil())
      .def("config_changes", [](const RunInfo& info, Loader& loader) {
        return info.config_changes(loader.reader().index());
      });
}

}  // namespace

void bind_runs(nb::module_& module) {
  bind_rules(module);
  bind_view(module);
  bind_late_copy(module);
  bind_info(module);
  bind_pending<Checkpoint>(module, "PendingCheckpoint");
  module.def("check_entry_name", check_entry_name);
  module.def("is_drilled", drill::is_active);
  module.def("refuse_in_drill", [](const std::string& what) { drill::refuse(what); });
  nb::class_<Engine>(module, "Engine")
      .def_static("open", open_engine, "path"_a, "keep"_a, "every"_a, "overhead"_a.none(),
                  "filename"_a, "stop_on"_a, "max_staging_bytes"_a.none(), "is_writer"_a)
      .def("view", &Engine::view)
      .def("check_save", &Engine::check_save, WithoutGil())
      .def(
          "save",
          [](Engine& engine, std::int64_t step, const Metrics& metrics, Snapshot& snapshot,
             const std::string& notes, const nb::bytes& trained, const RunInfo& info, bool pin,
             bool wait, Overlapped* overlapped) {
            return engine.save(
                step, metrics, {snapshot.root(), notes, info.stored(), paths_in(trained)},
                &snapshot, pin, wait, overlapped == nullptr ? nullptr : overlapped->copy);
          },
          "step"_a, "metrics"_a, "snapshot"_a, "notes"_a, "trained"_a, "info"_a, "pin"_a, "wait"_a,
          "late"_a = nb::none(), WithoutGil())
      .def("resume", resume, WithoutGil())
      .def("rewind", &Engine::rewind, WithoutGil())
      .def("is_called_for", &Engine::is_called_for, WithoutGil())
      .def("is_affordable", &Engine::is_affordable)
      .def("note_blocked",
           [](Engine& engine, double seconds) { engine.meter().note_blocked(Seconds(seconds)); })
      .def("stats",
           [](Engine& engine) {
             const Stats stats = engine.meter().stats();
             return std::tuple(stats.saves, stats.blocked_s, stats.write_s, stats.bytes,
                               stats.overhead);
           })
      .def("stopping", &Engine::stopping)
      .def("step", &Engine::step)
      .def("is_best", &Engine::is_best, WithoutGil())
      .def(
          "drain",
          [](Engine& engine, std::optional<double> timeout_s) {
            engine.drain(to_seconds(timeout_s));
          },
          "timeout_s"_a = nb::none(), WithoutGil())
      .def(
          "apply_retention",
          [](Engine& engine, std::optional<double> timeout_s) {
            return engine.apply_retention(to_seconds(timeout_s));
          },
          "timeout_s"_a.none(), WithoutGil())
      .def(
          "avoid_names",
          [](Engine& engine, const std::vector<Path>& names) {
            engine.avoid_names({names.begin(), names.end()});
          },
          WithoutGil())
      .def(
          "expect_state",
          [](Engine& engine, std::uint64_t size_bytes) {
            const auto staging = engine.expect_state(size_bytes);
            return staging ? std::optional(Memory{staging, staging->bytes()}) : std::nullopt;
          },
          WithoutGil())
      .def(
          "wait",
          [](Engine& engine, std::optional<double> timeout_s) {
            engine.wait(to_seconds(timeout_s));
          },
          "timeout_s"_a.none(), WithoutGil())
      .def(
          "close",
          [](Engine& engine, std::optional<double> timeout_s) {
            engine.close(to_seconds(timeout_s));
          },
          "timeout_s"_a.none(), WithoutGil());
}

}  // namespace waypost::bindings
