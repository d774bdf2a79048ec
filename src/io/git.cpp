#include "io/git.hpp"

#include <array>
#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>
#include <sstream>

#include "io/process.hpp"
#include "io/threads.hpp"

namespace waypost {
namespace {

std::string quoted_for_shell(const std::string& text) {
  std::string quoted = "'";
  for (const char each : text) {
    quoted += each == '\'' ? std::string("'\\''") : std::string(1, each);
  }
  return quoted + "'";
}

// Closes the pipe. Returns what its command has printed, or nothing if that failed.
std::string output_of(FILE* pipe) {
  std::string output;
  std::array<char, 4096> block{};
  while (std::feof(pipe) == 0 && (std::ferror(pipe) == 0 || errno == EINTR)) {
    output.append(block.data(), std::fread(block.data(), 1, block.size(), pipe));
  }
  // A program that ignores SIGCHLD gets -1 here, whatever the command's status.
  return ::pclose(pipe) > 0 ? std::string() : output;
}

std::optional<GitState> state_in(const std::string& status) {
  std::istringstream lines(status);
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

struct GitAnswers {
  std::mutex mutex;
  std::map<std::string, std::shared_future<std::optional<GitState>>> by_command;
};

}  // namespace

std::shared_future<std::optional<GitState>> ask_git(const std::vector<Path>& folders) {
  std::string command;
  for (const Path& folder : folders) {
    // Without optional locks, git writes nothing, and so cannot make the user's own git fail.
    command += "timeout 10 git --no-optional-locks -C " + quoted_for_shell(folder) +
               " status --porcelain=v2 --branch --no-ahead-behind --untracked-files=no "
               "2>/dev/null || ";
  }
  auto& answers = per_process<GitAnswers>();
  const std::lock_guard lock(answers.mutex);
  auto& answer = answers.by_command[command];
  if (!answer.valid()) {
    const auto promise = std::make_shared<std::promise<std::optional<GitState>>>();
    if (FILE* pipe = folders.empty() ? nullptr : ::popen((command + "false").c_str(), "re")) {
      start_thread([promise, pipe] { promise->set_value(state_in(output_of(pipe))); }).detach();
    } else {
      promise->set_value(std::nullopt);
    }
    answer = promise->get_future();
  }
  return answer;
}

}  // namespace waypost
