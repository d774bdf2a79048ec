// What each layout provides. `survey_folder` does the rest.
#pragma once

#include "foreign/layouts/scan.hpp"
#include "foreign/layouts/survey.hpp"

namespace waypost::layouts {

struct Layout {
  std::string_view name;
  // Whether the folder shows signs of this layout.
  bool (*matches)(const Scan& scan);
  // Gives the checkpoints in any order. Where `best`, `latest` or `history` is left empty, or names
  // no sound checkpoint, it is worked out from the steps, the metric and the mode.
  Survey (*read)(const Scan& scan);
  bool later_wins_ties = false;
  Found (*describe)(std::string_view id) = nullptr;
};

// Whether `folder` is a "checkpoints" that a survey of the folder above it lists too.
bool is_read_from_above(const Folder& folder);

extern const Layout kAccelerate;
extern const Layout kHuggingFace;
extern const Layout kJoeyNmt;
extern const Layout kLightning;
extern const Layout kMultiModel;
extern const Layout kMuZero;
extern const Layout kPlain;
extern const Layout kQuCumber;
extern const Layout kScored;

}  // namespace waypost::layouts
