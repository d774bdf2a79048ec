// Names checkpoints from a template such as "step-{step:08d}.pt".
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "waypost/checkpoint.hpp"

namespace waypost {

inline constexpr const char* kDefaultFilename = "step-{step:08d}.pt";

using IsTaken = std::function<bool(const std::string&)>;

// The first that is not taken of "<stem><ending>", "<stem><separator>2<ending>", and so on.
std::string free_name(const std::string& stem, const std::string& separator,
                      const std::string& ending, const IsTaken& is_taken);

class Naming {
 public:
  // Fields are `step` or a metric, with an optional format as in Python. Throws UsageError.
  explicit Naming(std::string_view pattern);

  // A missing metric is written as "nan": a name is no reason to lose a save.
  std::string name(std::int64_t step, const Metrics& metrics) const;
  // The name itself, or else with "-2" and so on before its extension.
  std::string free_variant(const std::string& name, const IsTaken& is_taken) const;
  // With its dot; may be empty.
  std::string extension() const;
  std::vector<std::string> metrics() const;

  // Nothing unless this template could have made `name`; otherwise its step, or 0 if it has none.
  std::optional<std::int64_t> match(std::string_view name) const;

 private:
  struct Field {
    std::string name;
    std::string format;
    std::string text_after;
  };

  bool match_from(std::size_t field, std::string_view rest, std::int64_t& step) const;

  std::string text_before_;
  std::vector<Field> fields_;
};

}  // namespace waypost
