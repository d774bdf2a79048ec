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
