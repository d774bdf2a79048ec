#include "io/git.hpp"

#include <array>
#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>
#include <sstream>

namespace waypost {
namespace {

std::string quoted_for_shell(const std::string& text) {
  std::string quoted = "'";
  for (const char each : text) {
    quoted += each == '\'' ? std::string("'\\''") : std::string(1, each);
  }
  return quoted + "'";
}

// Returns what the command prints, or nothing if it fails.
std::string output_of(const std::string& command) {
  FILE* pipe = ::popen(command.c_str(), "re");
  if (pipe == nullptr) {
    return {};
  }
  std::string output;
  std::array<char, 4096> block{};
  while (std::feof(pipe) == 0 && (std::ferror(pipe) == 0 || errno == EINTR)) {
    output.append(block.data(), std::fread(block.data(), 1, block.size(), pipe));
  }
  // A program that ignores SIGCHLD gets -1 here, whatever the command's status.
  return ::pclose(pipe) > 0 ? std::string() : output;
}

std::optional<GitState> ask_git(const Path& folder) {
  // Without optional locks, git writes nothing, and so cannot make the user's own git fail.
  std::istringstream lines(output_of(
      "timeout 10 git --no-optional-locks -C " + quoted_for_shell(folder) +
      " status --porcelain=v2 --branch --no-ahead-behind --untracked-files=no 2>/dev/null"));
  constexpr std::string_view kCommitLine = "# branch.oid ";
  GitState state;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kCommitLine) && !line.ends_with("(initial)")) {
      state.commit = line.substr(kCommitLine.size());
    }
    state.is_dirty = state.is_dirty || !line.starts_with('#');
  }
  return state.commit.empty() ? std::nullopt : std::optional(state);
}

}  // namespace

std::optional<GitState> git_state(const Path& folder) {
  static auto* const mutex = new std::mutex;
  static auto* const answers = new std::map<Path, std::optional<GitState>>;
  std::unique_lock lock(*mutex);
  if (const auto known = answers->find(folder); known != answers->end()) {
    return known->second;
  }
  lock.unlock();  // A child that is forked meanwhile must not inherit a held lock.
  auto state = ask_git(folder);
  lock.lock();
  return answers->try_emplace(folder, std::move(state)).first->second;
}

}  // namespace waypost
