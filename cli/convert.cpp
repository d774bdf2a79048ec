#include "convert.hpp"

#include "command.hpp"
#include "progress.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

class Convert final : public Command {
 public:
  Usage usage() override {
    return {"convert",
            "Write a checkpoint, or a part of it, in another format or dtype",
            "  waypost convert runs/demo/best.pt model.safetensors --key model --dtype bfloat16\n"
            "  waypost convert old.pth new.pt --strip-prefix module.\n"
            "  waypost convert model.safetensors.index.json model.pt\n",
            {{"IN", &input_, "A checkpoint, or an index of shards", true},
             {"OUT", &output_, "In torch's format, unless it ends in .safetensors", true},
             {"--key", &key_, "Only this part, as a dotted path"},
             {"--dtype", &dtype_, "For the floating tensors, such as float16 or bfloat16"},
             {"--strip-prefix", &prefix_, "Remove this from the start of keys"},
             {"-f,--force", &force_, "Replace OUT if it exists"}}};
  }

  Status run(bool json) override {
    const Output output{output_, force_ ? Overwrite::Yes : Overwrite::No, prefix_};
    const auto dtype = dtype_ ? std::optional(floating_dtype_named(*dtype_)) : std::nullopt;
    const CleanStop stop;
    ProgressBar bar("converting");
    const Written written = convert(real_file_system(), input_, key_, dtype, output);
    bar.clear();
    if (json) {
      print_json(written_json(output, written));
    } else {
      print_written(output, written);
    }
    return Status::Fine;
  }

 private:
  std::string input_;
  std::string output_;
  std::optional<std::string> key_;
  std::optional<std::string> dtype_;
  std::optional<std::string> prefix_;
  bool force_ = false;
};

}  // namespace

void print_written(const Output& output, const Written& written) {
  print_line(
      printable(compose("wrote {}: {}, {}", output.path.native(),
                        count_text(written.tensors, "tensor"), size_text(written.size_bytes))));
  if (!written.left_out.empty()) {
    print_line(paint("left out, as safetensors holds only tensors: " + quote_some(written.left_out),
                     Colour::Yellow));
  }
}

Json written_json(const Output& output, const Written& written) {
  return {{"path", output.path.native()},
          {"tensors", written.tensors},
          {"size", written.size_bytes},
          {"left_out", written.left_out}};
}

std::unique_ptr<Command> make_convert() { return std::make_unique<Convert>(); }

}  // namespace waypost::cli
