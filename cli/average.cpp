#include <cerrno>

#include "command.hpp"
#include "convert.hpp"
#include "ops/averaging.hpp"
#include "progress.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

class AverageCommand final : public Command {
 public:
  Usage usage() override {
    return {"average",
            "Write the mean of several checkpoints",
            "  waypost average a.pt b.pt c.pt --key model -o mean.pt\n"
            "  waypost average runs/demo --best 3 --key model -o mean.safetensors\n"
            "  waypost average runs/demo --last 3 --key model --keep-rest -o mean.pt\n",
            {{"PATH", &paths_, "Checkpoints; or one folder of them, with --best or --last", true},
             {"-o,--output", &output_, "In torch's format, unless it ends in .safetensors", true},
             {"--key", &key_, "Only this part of each, as a dotted path"},
             {"--keep-rest", &options_.keep_rest, "Also write all else that the newest holds"},
             {"--best", &best_, "Take this many of the run's best checkpoints"},
             {"--last", &last_, "Take this many of the run's newest checkpoints"},
             {"-f,--force", &force_, "Replace the output if it exists"}}};
  }

  Status run(bool json) override {
    FileSystem& fs = real_file_system();
    const Output output{output_, force_ ? Overwrite::Yes : Overwrite::No};
    check_vacant(fs, output);
    const std::vector<Path> inputs = choose_inputs(fs);
    Average mean = open_inputs(fs, inputs);
    const CleanStop stop;
    ProgressBar bar("averaging");
    const Written written = write_output(fs, mean.root(), key_, mean.lazy_tensors(), output);
    bar.clear();

    const std::vector<std::string> names(inputs.begin(), inputs.end());
    const std::string& newest = names[mean.newest_position()];
    if (json) {
      Json result = written_json(output, written);
      result.update({{"inputs", names}, {"newest", newest}, {"averaged", mean.averaged()}});
      print_json(result);
    } else {
      print_line(compose("averaged {} of {}; all else is from {}",
                         count_text(mean.averaged(), "tensor"), quote_some(names), quote(newest)));
      print_written(output, written);
    }
    return Status::Fine;
  }

 private:
  Average open_inputs(FileSystem& fs, const std::vector<Path>& inputs) const {
    try {
      return {fs, inputs, key_, options_};
    } catch (const IoError& error) {
      if (error.code() != EISDIR) {
        throw;
      }
      fail<UsageError>("{} is a folder; choose its checkpoints with --best N or --last N",
                       quote_path(error.path()));
    }
  }

  std::vector<Path> choose_inputs(FileSystem& fs) const {
    if (const auto count = best_ ? best_ : last_) {
      if ((best_ && last_) || paths_.size() > 1) {
        throw UsageError("pass either --best or --last, with the folder of one run");
      }
      return pick_checkpoints(fs, paths_.front(), best_ ? Pick::Best : Pick::Last, *count);
    }
    return {paths_.begin(), paths_.end()};
  }

  std::vector<std::string> paths_;
  std::string output_;
  std::optional<std::string> key_;
  AverageOptions options_;
  std::optional<std::int64_t> best_;
  std::optional<std::int64_t> last_;
  bool force_ = false;
};

}  // namespace

std::unique_ptr<Command> make_average() { return std::make_unique<AverageCommand>(); }

}  // namespace waypost::cli
