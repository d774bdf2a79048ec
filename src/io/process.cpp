#include "io/process.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <random>

#include "io/crc32.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::uint32_t this_boot() {
  static const std::uint32_t boot = [] {
    std::string id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
    return crc32(bytes_of(id + host_name()));
  }();
  return boot;
}

ProcessId this_process() {
  struct stat pid_namespace {};
  ::stat("/proc/self/ns/pid", &pid_namespace);
  return {crc32(bytes_of(host_name() + std::to_string(pid_namespace.st_ino))), ::getpid()};
}

std::optional<bool> is_alive(const ProcessId& process) {
  if (process.machine != this_process().machine || process.pid <= 0) {
    return std::nullopt;
  }
  return ::kill(process.pid, 0) == 0 || errno != ESRCH;
}

std::string random_id() {
  std::random_device random;
  return compose("{:08x}{:08x}", random(), random());
}

}  // namespace waypost
