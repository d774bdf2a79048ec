// Looking at a run, and holding and following its checkpoints.
#include "common.hpp"
#include "rules.hpp"
#include "waypost/run.hpp"

namespace waypost::bindings {

void bind_view(nb::module_& module) {
  nb::enum_<Which>(module, "Which").value("LATEST", Which::Latest).value("BEST", Which::Best);
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_ro("path", &Checkpoint::path)
      .def_ro("step", &Checkpoint::step)
      .def_ro("metrics", &Checkpoint::metrics)
      .def_ro("size", &Checkpoint::size)
      .def_ro("pinned", &Checkpoint::pinned)
      .def_ro("commit", &Checkpoint::commit)
      .def_ro("diverged", &Checkpoint::diverged)
      .def_ro("slim", &Checkpoint::slim)
      .def_prop_ro("time_s", [](const Checkpoint& checkpoint) {
        return Seconds(checkpoint.time.time_since_epoch()).count();
      });
  nb::class_<Hold>(module, "Hold")
      .def("checkpoint", &Hold::checkpoint, nb::rv_policy::copy)
      .def("release", &Hold::release, WithoutGil());
  nb::class_<Follower>(module, "Follower")
      .def("next", &Follower::next, WithoutGil())
      .def("close", &Follower::close, WithoutGil());
  nb::class_<RunView>(module, "View")
      .def_static("open", open, WithoutGil())
      .def_static("runs", runs, WithoutGil())
      .def("path", &RunView::path)
      .def("checkpoints", &RunView::checkpoints, WithoutGil())
      .def("history", &RunView::history, WithoutGil())
      .def("latest", &RunView::latest, WithoutGil())
      .def("best", &RunView::best, WithoutGil())
      .def("worst", &RunView::worst, WithoutGil())
      .def("pin", &RunView::pin, WithoutGil())
      .def("unpin", &RunView::unpin, WithoutGil())
      .def(
          "hold",
          [](const RunView& view, const Selector& selector) {
            return destroyed_without_gil(view.hold(selector));
          },
          WithoutGil())
      .def("report", &RunView::report, WithoutGil())
      .def("rewind", &RunView::rewind, WithoutGil())
      .def("prune",
           [](const RunView& view, const KeepRules& keep, bool dry_run) {
             const std::vector<KeepRule> rules = to_rules(keep);
             return without_gil([&] { return view.prune(rules, dry_run); });
           })
      .def(
          "follow",
          [](const RunView& view, std::optional<double> timeout_s) {
            return destroyed_without_gil(view.follow(to_seconds(timeout_s)));
          },
          "timeout_s"_a.none(), WithoutGil())
      .def(
          "ranking_metric",
          [](const RunView& view) {
            const auto rule = view.ranking();
            return rule ? std::optional(rule->metric) : std::nullopt;
          },
          WithoutGil());
}

}  // namespace waypost::bindings
