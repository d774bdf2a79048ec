#include "ops/drill/start.hpp"

#include <algorithm>
#include <utility>

#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

JobProcess launch(Workspace& workspace, const std::vector<std::string>& command) {
  workspace.channel().reset();
  return {command, workspace.path(), workspace.output()};
}

}  // namespace

Start::Start(Workspace& workspace, const std::vector<std::string>& command, Seconds timeout)
    : workspace_(workspace), timeout_(timeout), process_(launch(workspace, command)) {}

std::optional<Event> Start::next_save() {
  if (const auto reply = std::exchange(awaited_reply_, std::nullopt)) {
    workspace_.channel().reply(*reply);
  }
  const auto began = std::chrono::steady_clock::now();
  std::optional<int> status;
  while (true) {
    const Seconds waited = std::chrono::steady_clock::now() - began;
    // The events are read once more after the command has ended, since its last may explain why.
    while (auto event = workspace_.channel().take()) {
      if (event->type == Event::Type::Saved && !status) {
        longest_wait_ = std::max(longest_wait_, waited);
        awaited_reply_ = event->text;
        return event;
      }
      if (!note(*event)) {
        return std::nullopt;
      }
    }
    if (status) {
      return finish(*status == 0 ? End::Finished : End::Failed, end_text(*status));
    }
    if (waited > timeout_) {
      return finish(End::Hung, compose("made no save for {:.0f} s", timeout_.count()));
    }
    poll_interrupt();
    status = process_.poll_end();
  }
}

bool Start::note(const Event& event) {
  switch (event.type) {
    case Event::Type::Opened:
      opened_.emplace(event.run, event.path);
      if (looked_at_.contains(event.path)) {
        finish(End::SawRealRun, "read its real run before it opened that run");
        return false;
      }
      break;
    case Event::Type::Resumed:
      resumes_.emplace(event.run, event);
      break;
    case Event::Type::Looked:
      looked_at_.insert(event.path);
      break;
    case Event::Type::Substituted:
      substituted_ = event.path;
      break;
    case Event::Type::Refused:
      finish(End::Refused, event.text);
      return false;
    case Event::Type::Saved:
      break;
  }
  return true;
}

std::nullopt_t Start::finish(End end, std::string detail) {
  process_.kill();
  end_ = end;
  end_detail_ = std::move(detail);
  return std::nullopt;
}

Output Start::stop() {
  process_.kill();
  return read_output(workspace_.output());
}

const Event* Start::resume_of(const Path& run) const {
  const auto found = resumes_.find(run);
  return found == resumes_.end() ? nullptr : &found->second;
}

}  // namespace waypost::drill
