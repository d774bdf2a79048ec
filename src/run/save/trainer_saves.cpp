#include "run/save/trainer_saves.hpp"

#include <algorithm>

#include "format/nan_search.hpp"
#include "format/safetensors/writer.hpp"
#include "io/crc32.hpp"
#include "run/files.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Finds the checksum of a whole file that is a head followed by its parts, from those of the parts.
class SummingFraming final : public Framing {
 public:
  SummingFraming(Plan& plan, std::shared_ptr<std::uint32_t> crc)
      : inner_(std::move(plan.framing)), crc_(std::move(crc)) {
    for (const Part& part : plan.parts) {
      sizes_.push_back(part.size);
    }
  }

  void write(std::uint64_t offset, std::span<std::byte> window,
             std::span<const std::uint32_t> crcs) override {
    inner_->write(offset, window, crcs);
  }

  std::string head(std::span<const std::uint32_t> crcs) const override {
    std::string head = inner_->head(crcs);
    *crc_ = crc32(std::as_bytes(std::span(head)));
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      *crc_ = join_crc32(*crc_, crcs[i], sizes_[i]);
    }
    return head;
  }

 private:
  std::unique_ptr<Framing> inner_;
  std::shared_ptr<std::uint32_t> crc_;
  std::vector<std::uint64_t> sizes_;
};

}  // namespace

TrainerSaves::TrainerSaves(FileSystem& fs, const Path& path)
    : folder_(fs, path, true, TrainerFolder::Tenure::Lifetime),
      scratch_(fs, scratch_path(folder_.folder().path / "saving", Scratch::Catalog)) {}

void TrainerSaves::begin(std::int64_t step, bool blocking) {
  wait();
  with_nan_.clear();
  is_nan_widespread_ = false;
  label_ = compose("step {}", step);
  blocking_ = blocking;
  writer_.begin_batch();
}

void TrainerSaves::write(const Value& value, const Path& file, Feeder* feeder,
                         std::vector<std::string> trained) {
  // A torch file ends with its own checksum, so only a safetensors file needs vouching for.
  const auto crc = is_safetensors_name(file) ? std::make_shared<std::uint32_t>() : nullptr;
  Plan plan = crc ? plan_safetensors(value) : plan_torch_file({value});
  if (crc) {
    plan.framing = std::make_unique<SummingFraming>(plan, crc);
  }
  const std::string part = file.stem() == "optimizer" ? "optimizer" : "model";
  for (std::string& key : trained) {
    key.insert(0, part + ".");
  }
  const auto search = std::make_shared<NanSearch>(std::move(trained));
  search->attach(plan, Dict{{part, value}});
  const auto commit = [this, file, crc, search](const Producer& produce) {
    // Some subclasses have every rank write the weights, so the bytes go to a file of their own.
    FileSystem& fs = folder_.folder().fs;
    const Path own = scratch_path(file, Scratch::Catalog);
    write_new_file(fs, own, produce);
    std::ranges::copy(search->found(), std::back_inserter(with_nan_));
    is_nan_widespread_ = is_nan_widespread_ || search->is_widespread();
    if (crc) {
      folder_.vouch_for(own, *crc);
    }
    fs.rename(own, file, Overwrite::Yes);
  };
  const Path shown = folder_.folder().path / file.parent_path().filename() / file.filename();
  writer_.submit({label_, shown, std::move(plan), commit}, feeder, blocking_);
}

void TrainerSaves::publish(const Path& written, const TrainerSave& save) {
  writer_.after_saves(label_, written, [this, written, save, retires = !blocking_](bool all_saved) {
    const ScratchGuard remains(folder_.folder().fs, written.parent_path());
    if (all_saved) {
      folder_.note_nan(with_nan_, is_nan_widespread_);
      if (!folder_.publish(written, save).diverged && is_nan_widespread_) {
        warn_once_(early_divergence_text(folder_.folder().path));
      }
    }
    if (all_saved && retires) {
      folder_.seal(save);
    }
  });
  if (blocking_) {
    wait();
  }
}

void TrainerSaves::seal(const TrainerSave& save) {
  wait();
  folder_.seal(save);
}

void TrainerSaves::wait() {
  writer_.drain();
  writer_.throw_failure();
}

}  // namespace waypost
