// What the Python side of a mirror asks of the core. Keys cross as the file system's names do.
#include "loading.hpp"
#include "run/engine.hpp"
#include "run/mirror/fetching.hpp"
#include "run/mirror/history.hpp"
#include "run/mirror/sending.hpp"
#include "run/save/outcome.hpp"
#include "run/viewer.hpp"
#include "value/messages.hpp"

namespace waypost::bindings {
namespace {

ListOf<TupleOf<nb::str, int, int>> range_rows(const std::vector<ListedFiles::Range>& ranges) {
  nb::list rows;
  for (const auto& range : ranges) {
    rows.append(nb::make_tuple(file_name_text(range.key), range.start, range.end));
  }
  return rows;
}

RunView view_of(ListedFiles& files) {
  return RunView(std::make_shared<detail::Viewer>(Folder{files, files.root()}));
}

void bind_listed_files(nb::module_& module) {
  using Rows = std::vector<std::pair<Path, std::pair<std::uint64_t, std::int64_t>>>;
  nb::class_<ListedFiles>(module, "ListedFiles")
      .def(nb::init<Path>())
      .def("replace",
           [](ListedFiles& files, const Rows& rows) {
             std::map<std::string, ListedFiles::Listed> listing;
             for (const auto& [key, listed] : rows) {
               listing[key] = {listed.first, listed.second};
             }
             files.replace(listing);
           })
      .def("supply",
           [](ListedFiles& files, const Path& key, std::uint64_t start, const nb::bytes& bytes) {
             files.supply(key, start, {bytes.c_str(), bytes.size()});
           })
      .def("scan",
           [](ListedFiles& files, std::uint64_t margin_bytes) {
             without_gil([&] { return view_of(files).latest(); });
             return range_rows(files.take_wanted(margin_bytes));
           })
      .def("view", view_of, nb::keep_alive<0, 1>());
}

void bind_parcel(nb::module_& module) {
  nb::class_<Transfer>(module, "Transfer")
      .def_prop_ro("name", [](const Transfer& transfer) { return file_name_text(transfer.name); })
      .def_ro("commit", &Transfer::commit)
      .def_prop_ro("keys", [](const Transfer& transfer) { return file_name_texts(transfer.keys); })
      .def_prop_ro("marker_key",
                   [](const Transfer& transfer) { return file_name_text(transfer.marker_key); })
      .def_prop_ro("marker", [](const Transfer& transfer) { return bytes_from(transfer.marker); })
      .def_ro("blocked", &Transfer::blocked);
}

TupleOf<ListOf<TupleOf<nb::str, nb::bytes>>, ListOf<nb::str>> chore_rows(Mirror& mirror) {
  const Chores chores = without_gil([&] { return waypost::chores(mirror); });
  nb::list writes;
  for (const auto& [key, bytes] : chores.writes) {
    writes.append(nb::make_tuple(file_name_text(key), bytes_from(bytes)));
  }
  return nb::make_tuple(writes, file_name_texts(chores.removals));
}

// The file may be unlinked as soon as this returns.
std::shared_ptr<Loader> open_download(const Path& path, const std::string& name, bool verify) {
  return destroyed_without_gil(Loader(without_gil(
      [&] { return Reader(open_source(real_file_system(), path), name, check_if(verify)); })));
}

bool is_on_shared_mount(const Path& path) { return real_file_system().mount(path).is_shared; }

// Touching renews no listing of a mounted bucket, and may leave an object there.
void renew_listing(const Path& folder) {
  FileSystem& fs = real_file_system();
  fs.revalidate(folder);
  const Mount mount = fs.mount(folder);
  // A file may be in the folder's place, and touching a file can write to it.
  if (mount.caches_listings && !mount.lags && has_type(fs, folder, FileType::Directory)) {
    fs.touch(folder);
  }
}

}  // namespace

void bind_mirror(nb::module_& module) {
  bind_listed_files(module);
  bind_parcel(module);
  nb::class_<Mirror>(module, "Mirror")
      .def("__init__",
           [](Mirror* self, const Path& folder, const Path& label) {
             new (self) Mirror(real_file_system(), folder, label);
           })
      .def("serve", [](Mirror& mirror, const Engine& engine) { mirror.serve(engine.folder()); })
      .def("files", &Mirror::files, nb::rv_policy::reference_internal)
      .def("scan",
           [](Mirror& mirror, std::uint64_t margin_bytes) {
             return range_rows(without_gil([&] { return mirror.scan(margin_bytes); }));
           })
      .def("reconcile", reconcile, "resuming"_a, WithoutGil())
      .def("chores", chore_rows)
      .def("missing", missing, WithoutGil())
      .def("unreported", unreported)
      .def("is_fit_to_send", is_fit_to_send, WithoutGil())
      .def("confirm", confirm, WithoutGil())
      .def("retirement", retirement, WithoutGil())
      .def("to_replace_by_slim", to_replace_by_slim, WithoutGil())
      .def("to_fetch", to_fetch, WithoutGil())
      .def("new_download_folder", new_download_folder)
      .def("check",
           [](Mirror& mirror, const Transfer& transfer, const Path& download) {
             const auto problem = without_gil([&] { return check(mirror, transfer, download); });
             return problem ? std::optional(to_text(*problem)) : std::nullopt;
           })
      .def("adopt", adopt, WithoutGil())
      .def("names", [](const Mirror& mirror) { return file_name_texts(mirror.names()); })
      .def("has_best", [](Mirror& mirror) { return mirror.remote().best() != nullptr; });
  module.def("open_download", open_download);
  module.def("is_on_shared_mount", is_on_shared_mount, WithoutGil());
  module.def("renew_listing", renew_listing, WithoutGil());
  module.def("queue_warning", [](const std::string& message) { warn(message); });
  module.def("fail_at_exit", [] {
    detail::Outcome("an upload").finish(std::make_exception_ptr(Error("an upload failed")));
  });
}

}  // namespace waypost::bindings
