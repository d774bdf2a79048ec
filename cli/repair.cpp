#include "catalog/retention/retirer.hpp"
#include "command.hpp"
#include "json_output.hpp"
#include "run/drill/job.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

class Repair final : public Command {
 public:
  Usage usage() override {
    return {"repair",
            "Drop the damaged lines of a run's journal, so that retiring goes on",
            "  waypost repair runs/demo\n",
            {{"RUN", &path_, "The folder of a run, whose trainer may be running", true}}};
  }

  Status run(bool json) override {
    path_ = drill::folder_to_view(path_);
    Inventory inventory(existing_folder(real_file_system(), path_));
    inventory.rescan();
    std::vector<std::string> dropped;
    const bool is_damaged =
        inventory.has_lost_lines() || !inventory.journal().damaged_lines().empty();
    if (is_damaged && !drill::is_read_only(path_)) {
      const MetadataLock lock(inventory.folder());
      inventory.rescan();
      Retirer(inventory).record_history(lock);
      for (const std::string& line : inventory.journal().damaged_lines()) {
        dropped.push_back(printable(line));
      }
      inventory.journal().repair(lock);
      inventory.refresh();
    }
    if (json) {
      print_json({{"path", inventory.folder().path.native()}, {"dropped", dropped}});
    } else {
      for (const std::string& line : dropped) {
        print_line(paint(line, Colour::Dim));
      }
      print_line(
          compose("Dropped {} from the journal", count_text(dropped.size(), "damaged line")));
    }
    for (const BookkeepingDamage& damage : inventory.bookkeeping_damage()) {
      warn(damage.text());
    }
    return inventory.bookkeeping_damage().empty() ? Status::Fine : Status::Found;
  }

 private:
  std::string path_;
};

}  // namespace

std::unique_ptr<Command> make_repair() { return std::make_unique<Repair>(); }

}  // namespace waypost::cli
