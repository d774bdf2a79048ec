// What each command provides. Only main.cpp sees the argument parser, which is slow to compile.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace waypost::cli {

enum class Status : std::uint8_t {
  Fine = 0,
  Found = 1,   // Damage, or a difference.
  Failed = 2,  // Could not do it.
};

struct Parameter {
  std::string name;  // As in "--key", "-o,--output", or "PATH" for a positional one.
  std::variant<bool*, std::string*, std::optional<std::string>*, std::optional<std::int64_t>*,
               std::vector<std::string>*>
      value;
  std::string help;
  bool required = false;
};

struct Usage {
  std::string name;
  std::string summary;
  std::string examples;
  std::vector<Parameter> parameters;
  // If set, it receives all that follows "--", which the parser then never sees.
  std::vector<std::string>* after_dashes = nullptr;
  std::string statuses{};  // What the exit status means, if not the usual.
};

class Command {
 public:
  virtual ~Command() = default;

  // The parameters point into this object.
  virtual Usage usage() = 0;
  // An exception is printed, and gives status 1 if it reports damage and otherwise 2.
  virtual Status run(bool json) = 0;
};

std::unique_ptr<Command> make_ls();
std::unique_ptr<Command> make_show();
std::unique_ptr<Command> make_verify();
std::unique_ptr<Command> make_diff();
std::unique_ptr<Command> make_convert();
std::unique_ptr<Command> make_average();
std::unique_ptr<Command> make_drill();
std::unique_ptr<Command> make_prune();
std::unique_ptr<Command> make_rewind();
std::unique_ptr<Command> make_repair();
std::unique_ptr<Command> make_pin();
std::unique_ptr<Command> make_unpin();

}  // namespace waypost::cli
