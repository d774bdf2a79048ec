// The `waypost` command.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "command.hpp"
#include "format/reader.hpp"
#include "json_output.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

constexpr const char* kStatuses =
    "Exit status: 0 fine, 1 damage or a difference found, 2 could not do it.";

CLI::App* declare(CLI::App& app, const Usage& usage, bool& json) {
  CLI::App* parser = app.add_subcommand(usage.name, usage.summary);
  parser->footer("Examples:\n" + usage.examples + "\n" +
                 (usage.statuses.empty() ? kStatuses : usage.statuses));
  for (const Parameter& parameter : usage.parameters) {
    const auto add = [&](auto* value) {
      if constexpr (std::is_same_v<decltype(value), bool*>) {
        return parser->add_flag(parameter.name, *value, parameter.help);
      } else {
        // An option takes one value each time, so that it cannot swallow the paths after it.
        CLI::Option* option = parser->add_option(parameter.name, *value, parameter.help);
        return parameter.name.starts_with('-') ? option->allow_extra_args(false) : option;
      }
    };
    std::visit(add, parameter.value)->required(parameter.required);
  }
  parser->add_flag("--json", json, "Print one JSON object");
  return parser;
}

Status complain(const std::string& message, bool json, Status status) {
  print_error(message);
  if (json) {
    print_json({{"error", message}});
  }
  return status;
}

Status run(int argc, char** argv) {
  CLI::App app("Looks at and manages the checkpoints of training runs.", "waypost");
  app.set_version_flag("--version", "waypost " WAYPOST_VERSION);
  app.footer(std::string("Run 'waypost COMMAND --help' for examples.\n") + kStatuses);
  app.require_subcommand(0, 1);
  bool json = false;
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> commands;
  for (const auto make : {make_ls, make_show, make_verify, make_diff, make_convert, make_average,
                          make_prune, make_pin, make_unpin, make_rewind, make_repair, make_drill}) {
    auto command = make();
    const Usage usage = command->usage();
    if (usage.after_dashes != nullptr && argc > 1 && argv[1] == usage.name) {
      char** const end = argv + argc;
      char** const dashes = std::find(argv, end, std::string_view("--"));
      usage.after_dashes->assign(dashes == end ? end : dashes + 1, end);
      argc = static_cast<int>(dashes - argv);
    }
    commands.emplace_back(declare(app, usage, json), std::move(command));
  }
  try {
    app.parse(argc, argv);
    for (const auto& [parser, command] : commands) {
      if (parser->parsed()) {
        return command->run(json);
      }
    }
    std::fputs(app.help().c_str(), stderr);
    return Status::Failed;
  } catch (const CLI::Success& request) {
    app.exit(request);
    return Status::Fine;
  } catch (const CLI::ParseError& error) {
    json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
    return complain(printable(error.what()) + "; see --help", json, Status::Failed);
  } catch (const ForeignFile& error) {
    return complain(error.what(), json, Status::Failed);
  } catch (const DamagedError& error) {
    return complain(error.what(), json, Status::Found);
  } catch (const std::exception& error) {
    return complain(error.what(), json, Status::Failed);
  }
}

}  // namespace
}  // namespace waypost::cli

int main(int argc, char** argv) {
  using waypost::cli::Status;
  try {
    const Status status = waypost::cli::run(argc, argv);
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) {
      return static_cast<int>(status);
    }
    std::perror("waypost: error: could not write the output");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "waypost: error: %s\n", error.what());
  }
  return static_cast<int>(Status::Failed);
}
