// What `waypost.distributed` needs beside an Engine. Messages between ranks are bytes.
#include "format/dcp/reader.hpp"
#include "io/crc32.hpp"
#include "io/threads.hpp"
#include "loading.hpp"
#include "run/distributed/rank.hpp"
#include "run/info.hpp"
#include "snapshot.hpp"
#include "value/messages.hpp"

namespace waypost::bindings {
namespace {

using Blocks = std::map<std::string, std::vector<Tensor::Shape>>;  // Shape, offsets and sizes.

struct DcpFolder {
  Path path;
  DcpMetadata metadata;
};

// Rank 0 may have made or fetched the checkpoint since this machine last looked for it.
bool is_dcp_folder_now(const Path& path) {
  real_file_system().revalidate(path);
  real_file_system().revalidate(path / kDcpMetadataName);
  return is_dcp_folder(real_file_system(), path);
}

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
std::optional<Checkpoint> resume_by_path(Engine& engine, const Selector& source,
                                         const Callback<std::optional<nb::str>(nb::any)>& visit) {
  return engine.resume_by_path(source, [&](const Path& path) {
    const nb::gil_scoped_acquire gil;
    const nb::object problem = visit(path);
    if (!problem.is_none()) {
      throw DamagedFile(quote_path(path), nb::cast<std::string>(problem));
    }
  });
}

// A row is an address, the size of a piece, the number of pieces, and the distance between them.
std::vector<std::uint32_t> checksum_memory(const std::vector<std::array<std::uintptr_t, 4>>& rows) {
  std::vector<std::uint32_t> crcs(rows.size());
  std::uint64_t total_bytes = 0;
  for (const auto& [address, size_bytes, pieces, stride_bytes] : rows) {
    total_bytes += size_bytes * pieces;
  }
  constexpr std::uint64_t kBytesPerThread = 8U << 20U;
  const std::size_t threads = std::min(compute_threads(), total_bytes / kBytesPerThread + 1);
  parallel_for(rows.size(), threads, [&](std::size_t row, std::size_t /*worker*/) {
    const auto& [address, size_bytes, pieces, stride_bytes] = rows[row];
    for (std::size_t piece = 0; size_bytes > 0 && piece < pieces; ++piece) {
      crcs[row] = crc32({to_pointer(address + piece * stride_bytes), size_bytes}, crcs[row]);
    }
  });
  return crcs;
}

}  // namespace

void bind_ranks(nb::module_& module) {
  module.def("checksum_memory", checksum_memory, WithoutGil());
  module.def(
      "revalidate", [](const Path& path) { real_file_system().revalidate(path); }, WithoutGil());
  module.def("dcp_member_name", [](std::int64_t rank) { return dcp_member_name(rank); });
  module.def("is_dcp_folder", is_dcp_folder_now, WithoutGil());
  nb::class_<DcpFolder>(module, "DcpFolder")
      .def_static("open", open_dcp_folder, WithoutGil())
      .def_prop_ro("attempt", [](const DcpFolder& folder) { return folder.metadata.attempt; })
      .def("shapes",
           [](const DcpFolder& folder) {
             DictOf<nb::str, ListOf<int>> shapes;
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
      .def(
          "save",
          [](Rank& rank, const nb::bytes& ticket, Snapshot& snapshot, const std::string& notes,
             const nb::bytes& trained, const RunInfo& info, bool wait, bool ranks_differ,
             const std::optional<Overlapped>& overlapped) {
            const std::string_view text(ticket.c_str(), ticket.size());
            const auto& parts = snapshot.root().at("").as<Tuple>().items;
            const Unlocked unlocked;
            return rank.save(
                text, {parts.at(0), parts.at(1), notes, info.stored(), paths_in(trained)},
                &snapshot, wait, ranks_differ, overlapped ? overlapped->copy : nullptr);
          },
          "ticket"_a, "snapshot"_a, "notes"_a, "trained"_a, "info"_a, "wait"_a, "ranks_differ"_a,
          "late"_a = nb::none())
      .def("abandon", &Rank::abandon, WithoutGil())
      .def("stop", &Rank::stop)
      .def("export_position", &Rank::export_position, WithoutGil())
      .def("import_position", &Rank::import_position, WithoutGil());
}

}  // namespace waypost::bindings
