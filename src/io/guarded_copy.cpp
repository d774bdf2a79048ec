#include "io/guarded_copy.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

#include "io/memory.hpp"

namespace waypost {

bool guarded_copy(std::span<std::byte> into, std::span<const std::span<const std::byte>> sources) {
  const iovec target{into.data(), into.size()};
  std::vector<iovec> from;
  from.reserve(sources.size());
  for (const auto source : sources) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): an iovec has no constant form.
    from.push_back({const_cast<std::byte*>(source.data()), source.size()});
  }
  const ssize_t copied = ::process_vm_readv(::getpid(), &target, 1, from.data(), from.size(), 0);
  if (copied >= 0 || errno == EFAULT) {
    return copied == std::ssize(into);
  }
  for (const auto source : sources) {
    streaming_copy(into.first(source.size()), source.data());
    into = into.subspan(source.size());
  }
  return true;
}

}  // namespace waypost
