// What several test files need.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "hooked_file_system.hpp"
#include "waypost/waypost.hpp"

#define EXPECT_MENTIONS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

namespace waypost {

// Gives each test an empty folder, and collects its warnings.
class FolderTest : public testing::Test {
 protected:
  FolderTest();
  ~FolderTest() override;

  // All that were given since the last call.
  std::string take_warnings();

  const Path root_;

 private:
  std::mutex mutex_;
  std::string warnings_;
};

// A float32 tensor of `start`, `start + 1` and so on.
Tensor counting(std::int64_t count, float start = 0);
std::vector<float> floats(const Value& tensor);

std::string contents(const Path& path);
void overwrite(const Path& path, const std::string& bytes);
// Sorted, with hidden ones but without `.waypost`.
std::vector<std::string> names_in(const Path& folder);

using Names = std::vector<std::string>;

template <class Thrown, class Work>
std::string message_of(const Work& work) {
  try {
    work();
  } catch (const Thrown& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace waypost
