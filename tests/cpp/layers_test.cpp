// The rules for includes in CONTRIBUTING.md.
#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>

#include "support.hpp"

namespace waypost {
namespace {

struct Include {
  Path file;  // Relative to the folder that was searched.
  Path header;
  bool conditional;
};

// Only those in quotes, which are the project's own.
std::vector<Include> includes_under(const char* name) {
  const Path folder = Path(WAYPOST_SOURCE_DIR) / name;
  std::vector<Include> found;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    std::istringstream lines(entry.is_regular_file() ? contents(entry.path()) : "");
    int depth = 0;
    for (std::string line; std::getline(lines, line);) {
      depth += line.starts_with("#if") ? 1 : line.starts_with("#endif") ? -1 : 0;
      if (line.starts_with("#include \"")) {
        const std::size_t start = line.find('"') + 1;
        found.push_back({entry.path().lexically_relative(folder),
                         line.substr(start, line.find('"', start) - start), depth > 0});
      }
    }
  }
  EXPECT_FALSE(found.empty()) << folder;
  return found;
}

TEST(Layers, EachUsesOnlyThoseAboveIt) {
  constexpr std::array kLayers = {"waypost", "value", "io",    "format", "catalog",
                                  "foreign", "run",   "store", "ops"};
  const auto place = [&](const Path& path) {
    return std::find(kLayers.begin(), kLayers.end(), path.lexically_normal().begin()->native());
  };
  for (const Include& each : includes_under("src")) {
    ASSERT_TRUE(place(each.file) != kLayers.end()) << each.file << " is in no known layer";
    EXPECT_TRUE(place(each.header) <= place(each.file)) << each.file << " uses " << each.header;
  }
}

TEST(Layers, TheCatalogNamesNoOtherTool) {
  const Path catalog = Path(WAYPOST_SOURCE_DIR) / "src" / "catalog";
  for (const auto& entry : std::filesystem::recursive_directory_iterator(catalog)) {
    std::string text = entry.is_regular_file() ? contents(entry.path()) : "";
    std::ranges::transform(text, text.begin(), [](unsigned char each) {
      return static_cast<char>(std::tolower(each));
    });
    for (const char* tool : {"trainer", "hugging", "lightning", "joeynmt", "muzero", "qucumber",
                             "multimodel", "compat"}) {
      EXPECT_EQ(text.find(tool), std::string::npos) << entry.path() << " names " << tool;
    }
  }
}

TEST(Layers, PublicHeadersUseNoPrivateOne) {
  for (const Include& each : includes_under("include")) {
    EXPECT_EQ(*each.header.begin(), "waypost") << each.file << " uses " << each.header;
  }
}

// A build takes one branch only, so what the other lacks would show on someone else's machine.
TEST(Layers, OwnHeadersAreIncludedOnEveryPlatform) {
  for (const Include& each : includes_under("src")) {
    EXPECT_FALSE(each.conditional) << each.file << " has " << each.header << " under an #if";
  }
}

}  // namespace
}  // namespace waypost
