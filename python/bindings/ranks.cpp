// What `waypost.distributed` needs beside an Engine. Messages between ranks are bytes.
#include "format/dcp/reader.hpp"
#include "loading.hpp"
#include "run/distributed/rank.hpp"
#include "snapshot.hpp"
#include "value/messages.hpp"

namespace waypost::bindings {
namespace {

using Blocks = std::map<std::string, std::vector<Tensor::Shape>>;  // Shape, offsets and sizes.

struct DcpFolder {
  Path path;
  DcpMetadata metadata;
};

DcpFolder open_dcp_folder(const Path& path) {
  try {
    return {path, read_dcp_metadata(real_file_system(), path)};
  } catch (const DamagedError& error) {
    throw DamagedFile(quote_path(path), error.what());
  }
}

std::shared_ptr<Loader> loader_for(const DcpFolder& folder, std::int64_t rank,
                                   std::int64_t world_size, const Blocks& blocks) {
  RankView view{rank, world_size};
  for (const auto& [key, block] : blocks) {
    view.blocks[key] = {block.at(0), {block.at(1), block.at(2)}};
  }
  return destroyed_without_gil(Loader(Reader(quote_path(folder.path), Check::WhatIsRead, [&] {
    return index_dcp(real_file_system(), folder.path, folder.metadata, true, &view);
  })));
}

// `visit` returns what is damaged, or None.
std::optional<Checkpoint> resume_by_path(Engine& engine, const Selector& source, nb::handle visit) {
  return engine.resume_by_path(source, [&](const Path& path) {
    const nb::gil_scoped_acquire gil;
    const nb::object problem = visit(path);
    if (!problem.is_none()) {
      throw DamagedFile(quote_path(path), nb::cast<std::string>(problem));
    }
  });
}

}  // namespace

void bind_ranks(nb::module_& module) {
  module.def(
      "is_dcp_folder", [](const Path& path) { return is_dcp_folder(real_file_system(), path); },
      WithoutGil());
  nb::class_<DcpFolder>(module, "DcpFolder")
      .def_static("open", open_dcp_folder, WithoutGil())
      .def_prop_ro("attempt", [](const DcpFolder& folder) { return folder.metadata.attempt; })
      .def("shapes",
           [](const DcpFolder& folder) {
             nb::dict shapes;
             for (const DcpEntry& entry : folder.metadata.entries) {
               if (entry.dtype) {
                 shapes[to_text(entry.key)] = entry.shape;
               }
             }
             return shapes;
           })
      .def("loader", loader_for, WithoutGil());

  module.def("resume_by_path", resume_by_path, WithoutGil());
  nb::class_<Rank>(module, "Rank")
      .def(
          "__init__",
          [](Rank* self, Engine& engine, std::int64_t rank, std::int64_t size, double timeout_s) {
            new (self) Rank(engine, {rank, size, Seconds(timeout_s)});
          },
          nb::keep_alive<1, 2>())
      .def("invite", &Rank::invite, WithoutGil())
      .def("join", &Rank::join, WithoutGil())
      .def("begin",
           [](Rank& rank, std::int64_t step, const Metrics& metrics, bool pin) {
             return bytes_from(without_gil([&] { return rank.begin(step, metrics, pin); }));
           })
      .def("save",
           [](Rank& rank, const nb::bytes& ticket, Snapshot& snapshot, const std::string& notes,
              bool wait) {
             const std::string_view text(ticket.c_str(), ticket.size());
             const auto& parts = snapshot.root().at("").as<Tuple>().items;
             const Unlocked unlocked;
             return rank.save(text, {parts.at(0), parts.at(1), notes}, &snapshot, wait);
           })
      .def("abandon", &Rank::abandon, WithoutGil())
      .def("export_position", &Rank::export_position, WithoutGil())
      .def("import_position", &Rank::import_position, WithoutGil());
}

}  // namespace waypost::bindings
