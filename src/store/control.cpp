#include "store/control.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "store/segment.hpp"
#include "value/messages.hpp"

namespace waypost::shm {
namespace {

// Changes with any layout in this folder. Stores end with their processes, so nothing migrates.
constexpr std::uint64_t kStoreLayout = 0x0002'6572'6F74'7377;

struct ControlPage {
  std::uint64_t layout;
  std::atomic<Position> head;
  std::atomic<std::uint64_t> last_block;
  std::atomic<std::uint32_t> last_log;
  alignas(64) std::array<Bell, 64> bells;
};

static_assert(std::atomic<Position>::is_always_lock_free);

}  // namespace

bool Bell::sleep(std::uint32_t heard, Seconds timeout) {
  const auto whole = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec limit{whole.count(),
                       std::chrono::floor<std::chrono::nanoseconds>(timeout - whole).count()};
  return ::syscall(SYS_futex, &state_, FUTEX_WAIT, heard, &limit) == 0 || errno != EINTR;
}

void Bell::ring() {
  std::uint32_t state = state_.load();
  if ((state & 1U) != 0) {
    state_.compare_exchange_strong(state, state + 1);
    ::syscall(SYS_futex, &state_, FUTEX_WAKE, INT_MAX);
  }
}

void Control::create(const Home& home) {
  const std::string file(kControlFile);
  const Claim claim = create_segment(home, file, sizeof(ControlPage));
  share_segment(home, file)->at<ControlPage>(0).layout = kStoreLayout;
}

Control::Control(const Home& home) : page_(share_segment(home, std::string(kControlFile))) {
  if (!page_ || page_->bytes().size() != sizeof(ControlPage) ||
      page_->at<ControlPage>(0).layout != kStoreLayout) {
    fail<MismatchError>("{} is no store of this version of Waypost; use one version in all workers",
                        quote_path(home.path()));
  }
}

std::atomic<Position>& Control::head() const { return page_->at<ControlPage>(0).head; }

std::uint32_t Control::new_log_id() const { return ++page_->at<ControlPage>(0).last_log; }

std::uint64_t Control::new_block_id() const { return ++page_->at<ControlPage>(0).last_block; }

Bell& Control::bell(std::string_view key) const {
  auto& bells = page_->at<ControlPage>(0).bells;
  return bells[hash_key(key) % bells.size()];
}

void Control::ring_all() const {
  for (Bell& each : page_->at<ControlPage>(0).bells) {
    each.ring();
  }
}

std::uint64_t hash_key(std::string_view key) {
  std::uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
  for (const char byte : key) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  }
  return hash;
}

}  // namespace waypost::shm
