// What the compat classes need. See `compat/_catalog.py`.
// File names cross as paths, whose caster takes bytes that are not UTF-8.
#include <nanobind/stl/function.h>

#include "catalog/retention/ranking.hpp"
#include "catalog/selection.hpp"
#include "foreign/compat_writer.hpp"
#include "foreign/layouts/survey.hpp"
#include "rules.hpp"
#include "snapshot.hpp"

namespace waypost::bindings {
namespace {

void bind_listing(nb::module_& module) {
  nb::enum_<Mode>(module, "Mode").value("min", Mode::Min).value("max", Mode::Max);
  nb::enum_<EntryStatus>(module, "EntryStatus")
      .value("CURRENT", EntryStatus::Current)
      .value("ABANDONED", EntryStatus::Abandoned)
      .value("DAMAGED", EntryStatus::Damaged)
      .value("COPY", EntryStatus::Copy);
  nb::class_<CheckpointMember>(module, "CheckpointMember")
      .def_ro("path", &CheckpointMember::path)
      .def_ro("intact", &CheckpointMember::intact);
  nb::class_<FolderCheckpoint>(module, "FolderCheckpoint")
      .def_prop_ro("name", [](const FolderCheckpoint& self) { return file_name_text(self.name); })
      .def_prop_ro("files",
                   [](const FolderCheckpoint& self) {
                     DictOf<nb::str, CheckpointMember> files;
                     for (const CheckpointMember& file : self.files) {
                       files[file_name_text(file.name)] = file;
                     }
                     return files;
                   })
      .def_ro("step", &FolderCheckpoint::step)
      .def_ro("metrics", &FolderCheckpoint::metrics)
      .def_ro("commit", &FolderCheckpoint::commit)
      .def_ro("status", &FolderCheckpoint::status)
      .def_ro("old", &FolderCheckpoint::old)
      .def_ro("was_best", &FolderCheckpoint::was_best)
      .def_ro("pinned", &FolderCheckpoint::pinned)
      .def_prop_ro("awaits_import", &FolderCheckpoint::awaits_import);
  module.def(
      "list_compat_folder",
      [](const Path& path, const Convention& convention) {
        CompatListing listing = list_compat_folder(real_file_system(), path, convention);
        return std::pair(std::move(listing.checkpoints), listing.mode);
      },
      WithoutGil());
  module.def("describe_name", [](const std::string& layout, const Path& name) {
    const layouts::Found found = layouts::describe_as(layout, name.native());
    return std::pair(found.step, found.metrics);
  });
}

void bind_drafts(nb::module_& module) {
  nb::enum_<Shape>(module, "Shape")
      .value("FILE", Shape::File)
      .value("DIRECTORY", Shape::Directory)
      .value("GROUP", Shape::Group);
  nb::class_<Convention>(module, "Convention")
      .def(nb::init<std::string, std::optional<Best>, bool>(), "layout"_a, "ranking"_a.none(),
           "later_step_wins"_a);
  nb::class_<Draft>(module, "Draft")
      .def(
          "__init__",
          [](Draft* self, const Path& name, Shape shape, std::optional<std::int64_t> step,
             Metrics metrics, bool pinned) {
            new (self)
                Draft{step.value_or(kNoStep), std::move(metrics), pinned, {}, shape, name.native()};
          },
          "name"_a, "shape"_a, "step"_a.none(), "metrics"_a, "pinned"_a = false);
}

std::shared_ptr<CompatWriter> open_writer(const Path& path, std::string filename,
                                          std::string best_link, std::string latest_link,
                                          const KeepRules& keep, const Convention& convention) {
  CatalogOptions options{std::move(filename), std::move(best_link), std::move(latest_link),
                         Collision::Replace,  to_rules(keep),       convention};
  const Unlocked unlocked;
  return destroyed_without_gil(
      std::make_shared<CompatWriter>(real_file_system(), path, std::move(options)));
}

void bind_writer(nb::module_& module) {
  using Self = CompatWriter;
  using Names = std::vector<Path>;
  nb::class_<Self>(module, "CompatWriter")
      .def_static("open", open_writer)
      .def(
          "release", [](Self& self) { self.catalog().release(); }, WithoutGil())
      .def("reacquire", &Self::reacquire, WithoutGil())
      .def("checkpoints", &Self::checkpoints, WithoutGil())
      .def(
          "import_files",
          [](Self& self, const std::vector<std::pair<Draft, Names>>& rows) {
            std::vector<Self::Import> imports;
            imports.reserve(rows.size());
            for (const auto& [draft, files] : rows) {
              imports.emplace_back(draft, std::vector<std::string>(files.begin(), files.end()));
            }
            self.import_all(imports);
          },
          WithoutGil())
      .def("confine",
           [](Self& self, const Names& names) {
             self.confine({names.begin(), names.end()});
           })
      .def("would_keep", &Self::would_keep)
      .def("begin", &Self::begin, WithoutGil())
      .def(
          "write",
          [](Self& self, const std::optional<Path>& member, Snapshot& snapshot,
             const std::string& notes) {
            self.write(member, {snapshot.root(), notes}, &snapshot);
          },
          "member"_a.none(), "snapshot"_a, "notes"_a, WithoutGil())
      .def("stage", &Self::stage, WithoutGil())
      .def("commit",
           [](Self& self) { return file_name_texts(without_gil([&] { return self.commit(); })); })
      .def("abandon", &Self::abandon, WithoutGil())
      .def("remove", [](Self& self, const Names& names) {
        return file_name_texts(without_gil([&] {
          return self.catalog().retirer().remove({names.begin(), names.end()});
        }));
      });
}

// The rules that the core has for a run, for lists that a compat class keeps in Python.
void bind_policies(nb::module_& module) {
  module.def("is_better", is_better);
  module.def("rank", [](const std::vector<std::pair<double, std::optional<std::int64_t>>>& rows,
                        Mode mode, bool later_step_wins) {
    std::vector<Scored> scored;
    scored.reserve(rows.size());
    for (const auto& [score, step] : rows) {
      scored.push_back({score, step.value_or(kNoStep)});
    }
    return rank(scored, mode, later_step_wins);
  });
  module.def("free_name", [](const Path& stem, const std::string& separator,
                             const std::string& ending, const Callback<bool(nb::str)>& is_taken) {
    return file_name_text(free_name(stem, separator, ending, [&](const std::string& name) {
      return nb::cast<bool>(is_taken(file_name_text(name)));
    }));
  });
  nb::class_<Fallback>(module, "Fallback")
      .def("__init__",
           [](Fallback* self, const std::vector<Path>& names, const Fallback::Attempt& attempt) {
             new (self) Fallback(std::vector<std::string>(names.begin(), names.end()), attempt);
           })
      .def_prop_ro("passed_over", &Fallback::passed_over)
      .def("require_sound", [](const Fallback& self, const std::string& action,
                               const std::string& remedy) { self.require_sound(action, remedy); });
}

}  // namespace

void bind_catalogs(nb::module_& module) {
  bind_drafts(module);
  bind_listing(module);
  bind_writer(module);
  bind_policies(module);
  module.def(
      "make_directories",
      [](const Path& path) { make_directories(real_file_system(), absolute_path(path)); },
      WithoutGil());
}

}  // namespace waypost::bindings
