// What the plug-ins for other trainers need. See `lightning.py` and `transformers.py`.
#include "common.hpp"
#include "foreign/trainer_folder.hpp"
#include "run/files.hpp"

namespace waypost::bindings {

void bind_trainers(nb::module_& module) {
  module.def(
      "remove_after_saves", [](const Path& path) { remove_after_saves(real_file_system(), path); },
      WithoutGil());
  module.def("await_saves_to", await_saves_to, WithoutGil());
  module.def("finish_file_saves", finish_file_saves, WithoutGil());
  module.def("release_file_staging", release_file_staging, WithoutGil());

  nb::class_<TrainerFolder>(module, "TrainerFolder")
      .def_static(
          "open",
          [](const Path& path, bool retires) {
            return std::make_shared<TrainerFolder>(real_file_system(), path, retires);
          },
          "path"_a, "retires"_a = false, WithoutGil())
      .def(
          "seal",
          [](TrainerFolder& folder, std::int64_t step, Metrics metrics, std::int64_t total_limit,
             const std::string& best, const Best* ranking) {
            folder.seal({step, std::move(metrics), total_limit, best,
                         ranking == nullptr ? std::nullopt : std::optional(*ranking)});
          },
          "step"_a, "metrics"_a, "total_limit"_a, "best"_a, "ranking"_a.none(), WithoutGil());
  module.def(
      "newest_sound_trainer_checkpoint",
      [](const Path& path) { return newest_sound_trainer_checkpoint(real_file_system(), path); },
      WithoutGil());
  module.def(
      "check_loaded_best", [](const Path& path) { check_loaded_best(real_file_system(), path); },
      WithoutGil());
}

}  // namespace waypost::bindings
