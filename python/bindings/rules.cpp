#include "rules.hpp"

#include "waypost/run.hpp"

namespace waypost::bindings {
namespace {

// Rules have no default constructor, which the variant caster needs.
KeepRule to_rule(nb::handle rule) {
  if (nb::isinstance<Last>(rule)) {
    return nb::cast<Last>(rule);
  }
  return nb::isinstance<Best>(rule) ? KeepRule(nb::cast<Best>(rule)) : nb::cast<Every>(rule);
}

}  // namespace

void bind_rules(nb::module_& module) {
  using Names = std::vector<std::string>;
  const auto only = "only"_a = Names();
  nb::class_<Last>(module, "Last").def(nb::init<std::int64_t, const Names&>(), "count"_a, only);
  nb::class_<Best>(module, "Best")
      .def(
          "__init__",
          [](Best* rule, std::int64_t count, std::string metric, bool highest,
             const Names& entries) {
            new (rule) Best(count, std::move(metric), highest ? Mode::Max : Mode::Min, entries);
          },
          "count"_a, "metric"_a, "highest"_a, only);
  nb::class_<Every>(module, "Every")
      .def_static(
          "steps", [](std::int64_t steps, const Names& entries) { return Every(steps, entries); },
          "steps"_a, only)
      .def_static(
          "seconds",
          [](double seconds, const Names& entries) { return Every(Seconds(seconds), entries); },
          "seconds"_a, only);
  nb::class_<Overhead>(module, "Overhead").def(nb::init<double>());
}

std::vector<KeepRule> to_rules(const KeepRules& keep) {
  std::vector<KeepRule> rules;
  for (const nb::handle rule : keep) {
    rules.push_back(to_rule(rule));
  }
  return rules;
}

}  // namespace waypost::bindings
