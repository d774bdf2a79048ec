#include "run/drill/channel.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <thread>

#include "io/descriptor.hpp"
#include "io/durable.hpp"
#include "io/file_system.hpp"
#include "io/threads.hpp"

namespace waypost::drill {
namespace {

constexpr const char* kUnreachable =
    "this process cannot reach the drill that started it; if it runs on another machine or in a "
    "container, set TMPDIR to a folder that both see";

// Each field ends with a zero byte, which no path holds.
std::string event_bytes(const Event& event) {
  std::string bytes;
  for (const std::string& field :
       {std::string(1, static_cast<char>(event.type)), event.run.native(), event.path.native(),
        std::to_string(event.step), event.text}) {
    bytes += field;
    bytes += '\0';
  }
  return bytes;
}

}  // namespace

void Channel::post(const Event& event) const {
  // One appending write keeps the events of several processes apart.
  const std::string bytes = event_bytes(event);
  const Descriptor file(events(), O_WRONLY | O_APPEND);
  if (!file.valid()) {
    throw IoError(errno, scratch_, kUnreachable);
  }
  const ssize_t written =
      retrying([&] { return ::write(file.number(), bytes.data(), bytes.size()); });
  if (written != static_cast<ssize_t>(bytes.size())) {
    throw IoError(written < 0 ? errno : ENOSPC, scratch_, "could not report to the drill");
  }
}

void Channel::await_reply(const std::string& name) const {
  FileSystem& fs = real_file_system();
  const Descriptor file(events(), O_RDONLY);
  const Path reply = replies() / name;
  for (fs.revalidate(reply); !fs.stat(reply, Links::Keep); fs.revalidate(reply)) {
    if (file.status().st_nlink == 0) {
      ::_exit(1);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    poll_interrupt();
  }
}

void Channel::reset() {
  FileSystem& fs = real_file_system();
  fs.remove(events());
  remove_tree(fs, replies());
  fs.make_directory(replies());
  fs.open(events(), OpenMode::Create);
  taken_bytes_ = 0;
}

std::optional<Event> Channel::take() {
  const std::string all = read_file(real_file_system(), events()).value_or("");
  std::array<std::string, 5> fields;
  std::size_t at = taken_bytes_;
  for (std::string& field : fields) {
    const std::size_t end = all.find('\0', at);
    if (end == std::string::npos) {
      return std::nullopt;
    }
    field = all.substr(at, end - at);
    at = end + 1;
  }
  taken_bytes_ = at;
  return Event{static_cast<Event::Type>(fields[0][0]), fields[1], fields[2], std::stoll(fields[3]),
               fields[4]};
}

void Channel::reply(const std::string& name) const {
  real_file_system().open(replies() / name, OpenMode::Update);
}

}  // namespace waypost::drill
