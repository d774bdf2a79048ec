#include "catalog/state/skimming.hpp"

#include "format/version.hpp"
#include "value/messages.hpp"

namespace waypost {

Skimmer::Skimmer(const Folder& folder) {
  for (const Path& directory : {folder.path, folder.groups()}) {
    for (std::string& name : folder.list_if_present(directory)) {
      names_.insert(std::move(name));
    }
  }
}

// The codec sorts the keys. So a save's record is the first object inside the line, the record's
// name follows its metrics, and the version comes last.
bool Skimmer::is_retired_save(std::string_view json) const {
  constexpr std::string_view kBeforeName = R"(},"name":")";
  static const std::string kEnding = compose(R"("version":{}}})", kFormatVersion);
  const bool is_known_save =
      json.substr(0, json.find('{', 1)).ends_with(R"("saved":)") && json.ends_with(kEnding);
  const std::size_t at = is_known_save ? json.find(kBeforeName) : json.npos;
  if (at == json.npos) {
    return false;
  }
  std::string_view name = json.substr(at + kBeforeName.size());
  name = name.substr(0, name.find('"'));
  const bool is_escaped = name.find_first_of("%\\") != name.npos;
  return !is_escaped && !names_.contains(name);
}

}  // namespace waypost
