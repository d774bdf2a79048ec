// What the plug-ins for other trainers need. See `lightning/` and `transformers/`.
#include "foreign/lightning_folder.hpp"
#include "run/files.hpp"
#include "run/save/trainer_saves.hpp"
#include "snapshot.hpp"

namespace waypost::bindings {
namespace {

// A traceback may keep this object long after training, so closing cannot be left to its end.
struct OpenTrainerSaves {
  std::shared_ptr<TrainerSaves> saves;
};

void bind_trainer_saves(nb::module_& module) {
  using Self = OpenTrainerSaves;
  nb::class_<Self>(module, "TrainerSaves")
      .def_static(
          "open",
          [](const Path& path) {
            return Self{
                destroyed_without_gil(std::make_shared<TrainerSaves>(real_file_system(), path))};
          },
          WithoutGil())
      .def("scratch", [](Self& self) { return self.saves->scratch(); })
      .def(
          "begin",
          [](Self& self, std::int64_t step, bool blocking) { self.saves->begin(step, blocking); },
          WithoutGil())
      .def(
          "write",
          [](Self& self, Snapshot& snapshot, const Path& file, const nb::bytes& trained) {
            self.saves->write(snapshot.root(), file, &snapshot, paths_in(trained));
          },
          WithoutGil())
      .def(
          "publish",
          [](Self& self, const Path& written, const TrainerSave& save) {
            self.saves->publish(written, save);
          },
          WithoutGil())
      .def(
          "seal", [](Self& self, const TrainerSave& save) { self.saves->seal(save); }, WithoutGil())
      .def(
          "wait", [](Self& self) { self.saves->wait(); }, WithoutGil())
      .def("close", [](Self& self) { self.saves.reset(); });
}

}  // namespace

void bind_trainers(nb::module_& module) {
  module.def(
      "remove_after_saves", [](const Path& path) { remove_after_saves(real_file_system(), path); },
      WithoutGil());
  module.def("await_saves_to", await_saves_to, WithoutGil());
  module.def("finish_file_saves", finish_file_saves, WithoutGil());
  module.def("release_file_staging", release_file_staging, WithoutGil());
  module.def(
      "newest_sound_lightning_checkpoint",
      [](const Path& path) { return newest_sound_lightning_checkpoint(real_file_system(), path); },
      WithoutGil());

  nb::class_<TrainerSave>(module, "TrainerSave")
      .def(
          "__init__",
          [](TrainerSave* self, std::int64_t step, Metrics metrics, std::int64_t total_limit,
             const std::string& best, const Best* ranking) {
            new (self) TrainerSave{step, std::move(metrics), total_limit, best,
                                   ranking == nullptr ? std::nullopt : std::optional(*ranking)};
          },
          "step"_a, "metrics"_a, "total_limit"_a, "best"_a, "ranking"_a.none());
  nb::class_<TrainerFolder>(module, "TrainerFolder")
      .def_static(
          "open",
          [](const Path& path, bool retires) {
            return std::make_shared<TrainerFolder>(real_file_system(), path, retires);
          },
          "path"_a, "retires"_a = false, WithoutGil())
      .def("seal", &TrainerFolder::seal, WithoutGil());
  bind_trainer_saves(module);
  module.def(
      "newest_sound_trainer_checkpoint",
      [](const Path& path) { return newest_sound_trainer_checkpoint(real_file_system(), path); },
      WithoutGil());
  module.def(
      "check_named_checkpoint",
      [](const Path& path) { check_named_checkpoint(real_file_system(), path); }, WithoutGil());
  module.def(
      "check_loaded_best", [](const Path& path) { check_loaded_best(real_file_system(), path); },
      WithoutGil());
}

}  // namespace waypost::bindings
