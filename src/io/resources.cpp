#include "io/resources.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace waypost {
namespace {

// The numbers at the start of a kernel file. "max" and -1, which mean no limit, give none.
std::vector<std::uint64_t> numbers_in(const Path& path) {
  std::vector<std::uint64_t> numbers;
  std::ifstream file(path);
  for (std::int64_t number = 0; file >> number && number >= 0;) {
    numbers.push_back(static_cast<std::uint64_t>(number));
  }
  return numbers;
}

std::optional<std::uint64_t> labelled_number(const Path& path, std::string_view label) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    std::uint64_t number = 0;
    if (word == label && file >> number) {
      return number;
    }
  }
  return std::nullopt;
}

// This process's control group and its ancestors, in both versions of the hierarchy.
std::vector<Path> control_groups(const std::string& controller) {
  std::vector<Path> groups;
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // "<id>:<controllers>:<path>"
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    Path group = Path("/sys/fs/cgroup") / controllers;
    groups.push_back(group);
    for (const Path& level : Path(line.substr(second + 1)).relative_path()) {
      groups.push_back(group /= level);
    }
  }
  return groups;
}

std::size_t cpu_quota() {
  std::size_t cpus = std::numeric_limits<std::size_t>::max();
  for (const Path& group : control_groups("cpu")) {
    auto numbers = numbers_in(group / "cpu.max");
    for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      const auto more = numbers_in(group / name);
      numbers.insert(numbers.end(), more.begin(), more.end());
    }
    if (numbers.size() == 2 && numbers[1] > 0) {
      cpus = std::min(cpus, (numbers[0] + numbers[1] - 1) / numbers[1]);
    }
  }
  return cpus;
}

}  // namespace

std::size_t usable_cpus() {
  static const std::size_t quota = cpu_quota();
  cpu_set_t allowed;
  const long count = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? CPU_COUNT(&allowed)
                         : ::sysconf(_SC_NPROCESSORS_ONLN);
  return std::max<std::size_t>(std::min(static_cast<std::size_t>(count), quota), 1);
}

std::vector<MemoryLimit> memory_limits() {
  std::vector<MemoryLimit> limits;
  if (const auto kibibytes = labelled_number("/proc/meminfo", "MemAvailable:")) {
    limits.push_back({"/proc/meminfo", *kibibytes * 1024});
  }
  for (const Path& group : control_groups("memory")) {
    // The page cache counts towards the limit but gives way. Anonymous and shared memory do not.
    for (const auto& [limit_file, anonymous, shared] :
         {std::array{"memory.max", "anon", "shmem"},
          std::array{"memory.limit_in_bytes", "total_rss", "total_shmem"}}) {
      for (const std::uint64_t limit : numbers_in(group / limit_file)) {
        const std::uint64_t used = labelled_number(group / "memory.stat", anonymous).value_or(0) +
                                   labelled_number(group / "memory.stat", shared).value_or(0);
        limits.push_back({group / limit_file, limit - std::min(limit, used)});
      }
    }
  }
  return limits;
}

}  // namespace waypost
