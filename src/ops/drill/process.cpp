#include "ops/drill/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <utility>

#include "io/descriptor.hpp"
#include "run/drill/channel.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

constexpr int kPollMs = 3;

// The supervisor sends two numbers: the errno value of the start, and later the job's status.
// The drill sends one, to have the job killed.
void send_number(int socket, int number) {
  retrying([&] { return ::send(socket, &number, sizeof number, MSG_NOSIGNAL); });
}

// Returns nothing if the other side is gone.
std::optional<int> receive_number(int socket) {
  int number = 0;
  const ssize_t size = retrying([&] { return ::recv(socket, &number, sizeof number, 0); });
  return size == static_cast<ssize_t>(sizeof number) ? std::optional(number) : std::nullopt;
}

bool await_message(int socket) {
  pollfd watched{socket, POLLIN, 0};
  return ::poll(&watched, 1, kPollMs) > 0;
}

std::vector<int> own_children() {
  std::vector<int> children;
  std::error_code failure;
  for (std::filesystem::directory_iterator each("/proc", failure), end; !failure && each != end;
       each.increment(failure)) {
    const auto pid = static_cast<int>(std::strtol(each->path().filename().c_str(), nullptr, 10));
    siginfo_t ignored{};
    // This succeeds only for a child, and leaves the child as it is.
    if (pid > 0 &&
        ::waitid(P_PID, static_cast<id_t>(pid), &ignored, WEXITED | WNOHANG | WNOWAIT) == 0) {
      children.push_back(pid);
    }
  }
  return children;
}

// A child's id cannot pass to another process until the child is reaped, so only children are
// signalled. Their own children then become ours. A launcher thus dies before its workers, and
// cannot restart them.
void kill_descendants() {
  for (bool found = true; found;) {
    std::vector<int> killed = own_children();
    std::erase_if(killed, [](int pid) { return ::kill(pid, SIGKILL) != 0; });
    for (const int pid : killed) {
      retrying([&] { return ::waitpid(pid, nullptr, 0); });
    }
    found = !killed.empty();
  }
}

// Returns an errno value, or 0.
int spawn_job(std::vector<std::string> command, const Path& output, const sigset_t& mask,
              int& pid) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& each : command) {
    arguments.push_back(each.data());
  }
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, output.c_str(),
                                     O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
  ::posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  // In a session of its own, a script that signals its whole group reaches only the job.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  ::posix_spawnattr_setsigmask(&attributes, &mask);
  return ::posix_spawnp(&pid, arguments.front(), &files, &attributes, arguments.data(), environ);
}

void supervise(int socket, const std::vector<std::string>& command, const Path& scratch,
               const Path& output) {
  // The supervisor must outlive a Ctrl-C, and a signal to the drill's whole group.
  sigset_t all;
  sigset_t mask;
  ::sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, &mask);
  ::setsid();
  std::signal(SIGCHLD, SIG_DFL);
  ::setenv(kVariable, scratch.c_str(), 1);
  ::setenv("PYTHONUNBUFFERED", "1", 0);  // Otherwise a kill would lose the last of the output.

  int job = 0;
  const int failure =
      ::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 ? errno : spawn_job(command, output, mask, job);
  send_number(socket, failure);
  while (!await_message(socket)) {
    int status = 0;
    for (int ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == job) {
        send_number(socket, status);
        job = 0;
      }
    }
  }
  const bool drill_died = !receive_number(socket);
  kill_descendants();
  if (drill_died) {
    std::filesystem::remove_all(scratch);
  }
}

}  // namespace

JobProcess::JobProcess(const std::vector<std::string>& command, const Path& scratch,
                       const Path& output) {
  const auto cannot_run = [&](int code) {
    return IoError(code, command.front(), "could not run the command");
  };
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    throw cannot_run(errno);
  }
  supervisor_ = ::fork();
  if (supervisor_ == 0) {
    ::close(sockets[0]);
    try {
      supervise(sockets[1], command, scratch, output);
    } catch (...) {
      ::_exit(1);  // The stack above is the drill's, and must not unwind here.
    }
    ::_exit(0);
  }
  const int fork_failure = errno;
  ::close(sockets[1]);
  socket_ = sockets[0];
  const int failure = supervisor_ < 0 ? fork_failure : receive_number(socket_).value_or(ECHILD);
  if (failure != 0) {
    kill();
    throw cannot_run(failure);
  }
}

std::optional<int> JobProcess::poll_end() {
  if (!await_message(socket_)) {
    return std::nullopt;
  }
  const auto status = receive_number(socket_);
  if (!status) {
    throw Error("the process that supervises the job was killed, so the job may still be running");
  }
  return status;
}

void JobProcess::kill() {
  if (supervisor_ > 0) {
    send_number(socket_, 0);
    retrying([&] { return ::waitpid(supervisor_, nullptr, 0); });
    supervisor_ = -1;
  }
  if (socket_ >= 0) {
    ::close(std::exchange(socket_, -1));
  }
}

std::string end_text(int status) {
  return WIFSIGNALED(status) ? compose("was killed by signal {}", WTERMSIG(status))
                             : compose("ended with status {}", WEXITSTATUS(status));
}

}  // namespace waypost::drill
