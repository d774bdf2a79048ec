// `pin` and `unpin`.
#include "choosing.hpp"
#include "command.hpp"
#include "json_output.hpp"
#include "terminal.hpp"
#include "waypost/run.hpp"

namespace waypost::cli {
namespace {

class Pin final : public Command {
 public:
  explicit Pin(bool pins) : pins_(pins) {}

  Usage usage() override {
    const std::string name = pins_ ? "pin" : "unpin";
    return {name,
            pins_ ? "Keep a checkpoint for good, whatever the run's rules say"
                  : "Hand a pinned checkpoint back to the run's rules",
            compose("  waypost {0} runs/demo/step-00000500.pt\n"
                    "  waypost {0} runs/demo 500\n"
                    "  waypost {0} runs/demo best\n",
                    name),
            choice_.parameters()};
  }

  Status run(bool json) override {
    const Selector selector = choice_.selector();
    const RunView view = choice_.run();
    const Checkpoint checkpoint = pins_ ? view.pin(selector) : view.unpin(selector);
    const std::string name = checkpoint.path.filename();
    if (json) {
      print_json(checkpoint_json(checkpoint));
    } else {
      print_line(compose("{} {} (step {}){}", pins_ ? "Pinned" : "Unpinned",
                         paint(name, Colour::Bold), checkpoint.step,
                         pins_ ? "" : "; the rules apply at the next save or prune"));
    }
    return Status::Fine;
  }

 private:
  bool pins_;
  Choice choice_;
};

}  // namespace

std::unique_ptr<Command> make_pin() { return std::make_unique<Pin>(true); }
std::unique_ptr<Command> make_unpin() { return std::make_unique<Pin>(false); }

}  // namespace waypost::cli
