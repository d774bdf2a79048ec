#include "catalog/probe.hpp"

#include <algorithm>
#include <cerrno>

#include "io/durable.hpp"
#include "io/memory.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// The steps of one probe. Each names the ability that it tests, for the refusal.
class Trial {
 public:
  Trial(const Folder& folder, Mirroring mirroring)
      : folder_(folder),
        fs_(folder.fs),
        mirroring_(mirroring),
        first_(fs_, scratch_path(folder.path / "probe", Scratch::Catalog)),
        second_(fs_, scratch_path(folder.path / "probe", Scratch::Catalog)) {}

  void save_a_file() {
    const std::string tail = "the end\n";
    const std::string line = "one more line\n";
    const std::string written = std::string(kBlockBytes, 'w') + tail;
    std::unique_ptr<File> file;
    const Symptom uncached{ESPIPE, "if rclone mounts it, add --vfs-cache-mode writes; or "};
    step("write the parts of a file out of order", uncached, [&] {
      const Buffer block(kBlockBytes);  // Direct I/O needs aligned memory.
      std::ranges::fill(block.bytes(), std::byte{'w'});
      file = fs_.open(first_.path(), OpenMode::Create);
      try {
        file->allocate(written.size());
        write_all(*file, kBlockBytes, bytes_of(tail), Cache::Use);
        write_all(*file, 0, block.bytes().first(kBlockBytes), Cache::Bypass);
      } catch (const IoError& error) {
        file.reset();
        await_close_after(fs_, error);
        throw;
      }
    });
    step("sync and rename files, so saves could be torn", [&] {
      std::exchange(file, nullptr)->sync();
      fs_.rename(first_.path(), second_.path(), Overwrite::No);
    });
    step("replace one file with another", [&] {
      fs_.open(first_.path(), OpenMode::Create);
      fs_.rename(second_.path(), first_.path(), Overwrite::Yes);
      second_.release();
    });
    step("append to a file, as the journal needs", [&] {
      const auto reopened = fs_.open(first_.path(), OpenMode::Update);
      write_all(*reopened, written.size(), bytes_of(line), Cache::Use);
      reopened->sync();
    });
    step("read back what was written", [&] { expect_contents(first_.path(), written + line); });
    step("remove files, so nothing could be retired", [&] {
      fs_.remove(first_.path());
      first_.release();
    });
  }

  void rename_a_folder(FolderRename purpose) {
    const std::string text = "a member\n";
    step("create a folder", [&] {
      fs_.make_directory(first_.path());
      // gcsfuse can rename a folder that is empty.
      write_new_file(fs_, first_.path() / "member", text_producer(text));
    });
    // A rename opens no file, so EMFILE is gcsfuse saying that it would have to copy each one.
    const Symptom flat_bucket{EMFILE, "use a bucket with a hierarchical namespace; or "};
    step("rename a folder, which is how these checkpoints are committed or retired", flat_bucket,
         [&] {
           fs_.rename(first_.path(), second_.path(), Overwrite::No);
           first_.release();
         });
    if (purpose == FolderRename::ToCommit) {
      // rclone loses track of such files until it has uploaded them.
      step("read the files in a folder that was just renamed", {EIO, ""},
           [&] { expect_contents(second_.path() / "member", text); });
    }
  }

 private:
  // An errno value by which one kind of mount fails a step, and the remedy on that mount.
  struct Symptom {
    int code = 0;
    const char* remedy = "";
  };

  template <class Calls>
  void step(const char* ability, const Symptom& symptom, const Calls& calls) const {
    try {
      calls();
    } catch (const IoError& error) {
      const bool known = error.code() == symptom.code;
      if (!known && !means_weak_file_system(error.code())) {
        throw IoError(error.code(), folder_.path, "cannot write checkpoints to this folder");
      }
      // A mirror must remove files too, and a probe that fails early has not tried that.
      const char* mirror = mirroring_ == Mirroring::Possible
                               ? "name this one as its mirror or, if files cannot be removed here, "
                               : "";
      throw IoError(error.code(), folder_.path,
                    compose("this folder cannot {}; {}choose a folder on a local or POSIX network "
                            "file system, and {}copy the checkpoints from there",
                            ability, known ? symptom.remedy : "", mirror));
    }
  }

  template <class Calls>
  void step(const char* ability, const Calls& calls) const {
    step(ability, {}, calls);
  }

  void expect_contents(const Path& path, const std::string& written) const {
    const auto source = file_source(fs_.open(path, OpenMode::Read));
    if (source->read_string(0, source->size()) != written) {
      throw IoError(EOPNOTSUPP, path, "other bytes came back");
    }
  }

  const Folder& folder_;
  FileSystem& fs_;
  Mirroring mirroring_;
  ScratchGuard first_;
  ScratchGuard second_;
};

}  // namespace

bool probe_before_claiming(const Folder& folder, Mirroring mirroring) {
  try {
    Trial(folder, mirroring).save_a_file();
    return true;
  } catch (const IoError& error) {
    if (means_full_disk(error.code()) || error.code() == ENOENT || error.code() == ESTALE) {
      return false;
    }
    throw;
  }
}

void probe_as_writer(const Folder& folder, Mirroring mirroring) {
  try {
    Trial(folder, mirroring).save_a_file();
  } catch (const IoError& error) {
    if (!means_full_disk(error.code())) {
      throw;
    }
    warn(compose("{} can be resumed from, but saves will fail for now: {}", quote_path(folder.path),
                 error.reason()));
  }
}

void probe_renaming_folders(const Folder& folder, FolderRename purpose, Mirroring mirroring) {
  try {
    Trial(folder, mirroring).rename_a_folder(purpose);
  } catch (const IoError& error) {
    if (!means_full_disk(error.code())) {
      throw;
    }
  }
}

}  // namespace waypost
