#include "choosing.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

class Rewind final : public Command {
 public:
  Usage usage() override {
    return {"rewind", "Make a checkpoint the one that the next resume takes; deletes nothing",
            "  waypost rewind runs/demo 500\n"
            "  waypost rewind runs/demo best\n"
            "  waypost rewind runs/demo/step-00000500.pt\n",
            choice_.parameters()};
  }

  Status run(bool json) override {
    const Selector selector = choice_.selector();
    RunView view = choice_.run();
    const std::optional<Checkpoint> best = view.best();
    const Checkpoint checkpoint = view.rewind(selector);
    if (json) {
      print_json(checkpoint_json(checkpoint));
    } else {
      print_line(compose("The next resume takes {} (step {}).",
                         paint(checkpoint.path.filename().native(), Colour::Bold),
                         checkpoint.step));
      print_line(
          "Later checkpoints stay until 'waypost prune', or until a Trainer saves their steps "
          "again.");
      if (best && best->commit > checkpoint.commit) {
        print_line(compose("Step {} is among those, and so is no longer the best.", best->step));
      }
    }
    return Status::Fine;
  }

 private:
  Choice choice_;
};

}  // namespace

std::unique_ptr<Command> make_rewind() { return std::make_unique<Rewind>(); }

}  // namespace waypost::cli
