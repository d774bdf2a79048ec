#include "support.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <numeric>

#include "io/durable.hpp"

namespace waypost {
namespace {

Path make_temporary_folder() {
  std::string pattern = std::filesystem::temp_directory_path() / "waypost-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) {
    throw IoError(errno, pattern, "could not create");
  }
  return pattern;
}

class HookedFile final : public File {
 public:
  HookedFile(HookedFileSystem& fs, Path path, std::unique_ptr<File> file)
      : fs_(fs), path_(std::move(path)), file_(std::move(file)) {}

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> into, Cache cache) override {
    return before("read").read_some(offset, into.first(std::min(into.size(), fs_.most_bytes)),
                                    cache);
  }
  std::size_t write_some(std::uint64_t offset, std::span<const std::byte> bytes,
                         Cache cache) override {
    return before("write").write_some(offset, bytes.first(std::min(bytes.size(), fs_.most_bytes)),
                                      cache);
  }
  std::uint64_t size() override { return before("size").size(); }
  void allocate(std::uint64_t size_bytes) override { before("allocate").allocate(size_bytes); }
  void sync() override { before("sync").sync(); }
  bool is_cached(std::uint64_t offset, std::uint64_t size_bytes) override {
    return file_->is_cached(offset, size_bytes);
  }
  std::shared_ptr<std::byte> map() override { return before("map").map(); }

 private:
  File& before(const std::string& call) {
    fs_.before(call, path_);
    return *file_;
  }

  HookedFileSystem& fs_;
  Path path_;
  std::unique_ptr<File> file_;
};

}  // namespace

FolderTest::FolderTest() : root_(make_temporary_folder()) {
  set_warning_handler([this](const std::string& message) {
    const std::lock_guard lock(mutex_);
    warnings_ += message + "\n";
  });
}

FolderTest::~FolderTest() {
  set_warning_handler({});
  EXPECT_EQ(take_warnings(), "");
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

std::string FolderTest::take_warnings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warnings_, {});
}

FileSystem& HookedFileSystem::before(const std::string& call, const Path& path) {
  const std::lock_guard lock(mutex_);
  if (hook) {
    hook(call, path);
  }
  return real_file_system();
}

std::unique_ptr<File> HookedFileSystem::open(const Path& path, OpenMode mode) {
  return std::make_unique<HookedFile>(*this, path, before("open", path).open(path, mode));
}
std::optional<FileInfo> HookedFileSystem::stat(const Path& path, Follow follow) {
  return before("stat", path).stat(path, follow);
}
std::vector<std::string> HookedFileSystem::list(const Path& directory) {
  return before("list", directory).list(directory);
}
void HookedFileSystem::make_directory(const Path& path) {
  before("mkdir", path).make_directory(path);
}
void HookedFileSystem::rename(const Path& from, const Path& to, Overwrite overwrite) {
  before("rename", to).rename(from, to, overwrite);
}
void HookedFileSystem::remove(const Path& path) { before("remove", path).remove(path); }
void HookedFileSystem::symlink(const Path& target, const Path& link) {
  before("symlink", link).symlink(target, link);
}
Path HookedFileSystem::read_link(const Path& link) {
  return before("readlink", link).read_link(link);
}
void HookedFileSystem::sync_directory(const Path& path) {
  before("syncdir", path).sync_directory(path);
}
std::unique_ptr<FileLock> HookedFileSystem::try_lock(const Path& path, std::uint64_t slot,
                                                     LockMode mode) {
  FileSystem& real = before("lock", path);
  return fakes_locks ? std::make_unique<FileLock>() : real.try_lock(path, slot, mode);
}

Tensor counting(std::int64_t count, float start) {
  Tensor tensor = Tensor::zeros(DType::Float32, {count});
  std::iota(tensor.elements<float>().begin(), tensor.elements<float>().end(), start);
  return tensor;
}

std::vector<float> floats(const Value& tensor) {
  const Tensor dense = tensor.as<Tensor>().clone();
  return {dense.elements<float>().begin(), dense.elements<float>().end()};
}

std::string contents(const Path& path) { return read_file(real_file_system(), path).value(); }

void overwrite(const Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<std::string> names_in(const Path& folder) {
  auto names = real_file_system().list(folder);
  std::erase(names, ".waypost");
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace waypost
