// The catalog, for Python code that names and fills checkpoints itself. See `_catalog.py`.
#include "catalog/catalog.hpp"
#include "catalog/helpers.hpp"
#include "catalog/inventory.hpp"
#include "catalog/state/codec.hpp"
#include "foreign/compat_folder.hpp"
#include "foreign/layouts/survey.hpp"
#include "format/torch/writer.hpp"
#include "io/parallel_write.hpp"
#include "ops/verification.hpp"
#include "rules.hpp"
#include "snapshot.hpp"

namespace waypost::bindings {
namespace {

// Python ends a transaction itself, since a traceback could keep the object for long.
struct OpenTransaction {
  std::shared_ptr<Transaction> transaction;

  Transaction& get() const {
    if (!transaction) {
      throw UsageError("this transaction has ended");
    }
    return *transaction;
  }
};

// File names cross as paths, whose caster takes bytes that are not UTF-8.
template <class Names>
Names native_names(const std::vector<Path>& paths) {
  Names names;
  for (const Path& path : paths) {
    names.insert(names.end(), path.native());
  }
  return names;
}

nb::tuple holdings_rows(const FolderCheckpoints& holdings) {
  nb::list rows;
  for (const FolderCheckpoint& each : holdings.checkpoints) {
    nb::list files;
    for (const HeldFile& file : each.files) {
      files.append(nb::make_tuple(file_name_text(file.name), file.path, file.intact));
    }
    rows.append(nb::make_tuple(file_name_text(each.name), files, each.step, each.metrics,
                               each.commit, static_cast<int>(each.status), to_text(each.problem),
                               each.old, each.was_best, each.pinned));
  }
  return nb::make_tuple(
      rows, holdings.mode ? std::optional(*holdings.mode == Mode::Max) : std::optional<bool>());
}

nb::tuple look_at_folder(const Path& path, const Convention& convention) {
  FolderCheckpoints holdings;
  if (const Unlocked unlocked; real_file_system().stat(path, Follow::Yes)) {
    Inventory inventory(existing_folder(real_file_system(), path));
    inventory.rescan();
    holdings = list_holdings(inventory, convention, Members::Check);
  }
  return holdings_rows(holdings);
}

std::shared_ptr<Catalog> open_catalog(const Path& path, std::string filename, std::string best_link,
                                      std::string latest_link, const nb::list& keep,
                                      const Convention& convention) {
  CatalogOptions options{std::move(filename), std::move(best_link), std::move(latest_link)};
  options.convention = convention;
  options.rules = to_rules(keep);
  const Unlocked unlocked;
  return destroyed_without_gil(
      std::make_shared<Catalog>(real_file_system(), absolute_path(path), options));
}

Draft continuing(Catalog& catalog, Draft draft, bool afresh) {
  draft.lineage = next_lineage(catalog.inventory(), catalog.last_commit(), afresh);
  return draft;
}

// Runs `work` without the GIL, and returns the names that left the catalog meanwhile.
template <class Work>
nb::list retired_by(Catalog& catalog, const Work& work) {
  std::vector<std::string> before;
  for (const Entry& entry : catalog.inventory().entries()) {
    before.push_back(entry.name);
  }
  {
    const Unlocked unlocked;
    work();
  }
  std::set<std::string_view> after;
  for (const Entry& entry : catalog.inventory().entries()) {
    after.insert(entry.name);
  }
  nb::list retired;
  for (const std::string& name : before) {
    if (!after.contains(name)) {
      retired.append(file_name_text(name));
    }
  }
  return retired;
}

void write_snapshot(OpenTransaction& open, const std::optional<Path>& member, Snapshot& snapshot,
                    const std::string& notes) {
  Transaction& transaction = open.get();
  Plan plan = plan_torch_file({snapshot.root(), notes}, member ? "" : encode(transaction.record()));
  const Producer produce = [&](Sink& sink) { stream(plan, sink, &snapshot); };
  member ? transaction.write(member->native(), produce) : transaction.write(produce);
}

void bind_drafts(nb::module_& module) {
  nb::enum_<Shape>(module, "Shape")
      .value("FILE", Shape::File)
      .value("DIRECTORY", Shape::Directory)
      .value("GROUP", Shape::Group);
  nb::enum_<Collision>(module, "Collision")
      .value("SUFFIX", Collision::Suffix)
      .value("REPLACE", Collision::Replace)
      .value("REFUSE", Collision::Refuse);
  nb::class_<Convention>(module, "Convention")
      .def(
          "__init__",
          [](Convention* self, std::string layout, const Best* ranking, bool later_step_wins) {
            new (self) Convention{std::move(layout),
                                  ranking == nullptr ? std::nullopt : std::optional(*ranking),
                                  later_step_wins};
          },
          "layout"_a, "ranking"_a.none(), "later_step_wins"_a);
  nb::class_<Draft>(module, "Draft")
      .def(
          "__init__",
          [](Draft* self, const std::optional<Path>& name, Shape shape,
             std::optional<std::int64_t> step, Metrics metrics, bool pinned, Collision collision) {
            new (self) Draft{step.value_or(kNoStep),
                             std::move(metrics),
                             pinned,
                             {},
                             shape,
                             name ? std::optional(name->native()) : std::nullopt,
                             collision};
          },
          "name"_a.none(), "shape"_a, "step"_a.none(), "metrics"_a, "pinned"_a, "collision"_a);
  nb::class_<OpenTransaction>(module, "Transaction")
      .def("write", write_snapshot, "member"_a.none(), "snapshot"_a, "notes"_a, WithoutGil())
      .def("staging_path",
           [](OpenTransaction& open, const Path& member) {
             return open.get().staging_path(member.native());
           })
      .def(
          "adopt",
          [](OpenTransaction& open, const Path& member) { open.get().adopt(member.native()); },
          WithoutGil())
      .def(
          "abandon", [](OpenTransaction& open) { open.transaction.reset(); }, WithoutGil());
}

void bind_writer(nb::module_& module) {
  using NameSet = std::set<std::string>;
  nb::class_<Catalog>(module, "Catalog")
      .def_static("open", open_catalog)
      .def("release", &Catalog::release, WithoutGil())
      .def("reacquire", &Catalog::reacquire, WithoutGil())
      .def("holdings",
           [](Catalog& catalog) {
             FolderCheckpoints holdings;
             {
               const Unlocked unlocked;
               const Inventory& inventory = catalog.inventory();
               holdings = list_holdings(inventory, inventory.settings().convention, Members::Trust);
             }
             return holdings_rows(holdings);
           })
      .def(
          "take_in",
          [](Catalog& catalog, const Draft& draft, const std::vector<Path>& files) {
            catalog.take_in(continuing(catalog, draft, false),
                            native_names<std::vector<std::string>>(files));
          },
          WithoutGil())
      .def("move_links", &Catalog::move_links, WithoutGil())
      .def("confine",
           [](Catalog& catalog, const std::vector<Path>& names) {
             catalog.retirer().confine(native_names<NameSet>(names));
           })
      .def("would_keep",
           [](Catalog& catalog, const Metrics& metrics, std::int64_t step) {
             return catalog.retirer().would_keep(metrics, step);
           })
      .def(
          "begin",
          [](Catalog& catalog, const Draft& draft, bool afresh) {
            return OpenTransaction{destroyed_without_gil<Transaction>(
                catalog.begin(continuing(catalog, draft, afresh)))};
          },
          WithoutGil())
      .def("commit",
           [](Catalog& catalog, OpenTransaction& open) {
             Checkpoint checkpoint;
             const nb::list retired =
                 retired_by(catalog, [&] { checkpoint = catalog.commit(open.get()); });
             open.transaction.reset();
             return nb::make_tuple(std::move(checkpoint), retired);
           })
      .def("remove", [](Catalog& catalog, const std::vector<Path>& names) {
        return retired_by(catalog, [&] { catalog.retirer().remove(native_names<NameSet>(names)); });
      });
}

}  // namespace

void bind_catalogs(nb::module_& module) {
  bind_drafts(module);
  bind_writer(module);
  module.def("holdings", look_at_folder);
  module.def("describe_name", [](const std::string& layout, const Path& name) {
    const layouts::Found found = layouts::describe_as(layout, name.native());
    return std::pair(found.step, found.metrics);
  });
  module.def(
      "make_directories",
      [](const Path& path) { make_directories(real_file_system(), absolute_path(path)); },
      WithoutGil());
}

}  // namespace waypost::bindings
