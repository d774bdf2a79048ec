#include "io/sink.hpp"

#include <cerrno>

#include "io/source.hpp"

namespace waypost {
namespace {

// Below this, the extra calls of direct I/O cost more than the copy that it saves.
constexpr std::uint64_t kSmallestDirectFile = 1U << 20U;
// Direct and cached writes must not meet in one page, and pages can be this large.
constexpr std::uint64_t kLargestPage = 64U << 10U;

class FileSink final : public Sink {
 public:
  explicit FileSink(File& file) : file_(file) {}

  bool is_concurrent() const override { return true; }

  void prepare(std::uint64_t total_bytes) override {
    direct_ = total_bytes >= kSmallestDirectFile;
    if (direct_) {
      file_.allocate(total_bytes);  // Writes that extend a file would wait for one another.
    }
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    const std::size_t direct = direct_ ? bytes.size() / kLargestPage * kLargestPage : 0;
    write_all(file_, offset, bytes.first(direct), Cache::Bypass);
    write_all(file_, offset + direct, bytes.subspan(direct), Cache::Use);
  }

 private:
  File& file_;
  bool direct_ = false;
};

}  // namespace

void write_new_file(FileSystem& fs, const Path& path, const Producer& produce,
                    const Path& replaced) {
  try {
    const auto file =
        replaced.empty() ? fs.open(path, OpenMode::Create) : fs.create_replacement(path, replaced);
    FileSink sink(*file);
    produce(sink);
    if (!replaced.empty()) {
      file->copy_permissions(replaced);
    }
    file->sync();
  } catch (const IoError& error) {
    await_close_after(fs, error);
    throw;
  }
}

void await_close_after(FileSystem& fs, const IoError& error) {
  if (error.code() == ESPIPE) {
    fs.pause(std::chrono::milliseconds(250));
  }
}

Producer text_producer(std::string text) {
  return [text = std::move(text)](Sink& sink) {
    sink.prepare(text.size());
    sink.write(0, bytes_of(text));
  };
}

}  // namespace waypost
