// The journal tells what a crash left from what was damaged.
#include "catalog/state/journal.hpp"

#include "support.hpp"

namespace waypost {
namespace {

class JournalTest : public FolderTest {
 protected:
  JournalTest() {
    waypost::Run run(root_, {});
    run.save(1, {{"a loss", 1}}).wait();
    run.report(1, {{"late", 0.125}});
    run.save(2).wait();
    last_line_ = contents(folder_.journal()).size();
    run.report(2, {{"late", 1}});
    whole_ = contents(folder_.journal());
  }

  std::size_t damaged_lines_in(const std::string& text) {
    overwrite(folder_.journal(), text);
    Journal journal(folder_);
    journal.refresh();
    return journal.damaged_lines().size();
  }

  const Folder folder_{real_file_system(), root_};
  std::string whole_;
  std::size_t last_line_ = 0;
};

TEST_F(JournalTest, SkimmingPassesOverTheSavesThatAreGone) {
  Journal whole(folder_);
  whole.refresh();
  ASSERT_EQ(whole.saves().size(), 2);
  std::filesystem::remove(root_ / whole.saves().at(1).record.name);

  Journal skimmed(folder_);
  skimmed.skim();
  skimmed.refresh();
  EXPECT_FALSE(skimmed.saves().contains(1));
  EXPECT_TRUE(skimmed.saves().contains(2));
}

TEST_F(JournalTest, EveryFlippedBitIsDamage) {
  for (std::size_t bit = 0; bit < whole_.size() * 8; ++bit) {
    std::string text = whole_;
    text[bit / 8] = static_cast<char>(text[bit / 8] ^ (1 << (bit % 8)));
    EXPECT_GT(damaged_lines_in(text), 0) << text;
  }
}

TEST_F(JournalTest, ZerosBeforeTheLastLineAreDamage) {
  for (std::size_t start = 0; start + 40 <= last_line_; start += 7) {
    EXPECT_GT(damaged_lines_in(std::string(whole_).replace(start, 40, 40, '\0')), 0) << start;
  }
  EXPECT_GT(damaged_lines_in(std::string(4096, '\0')), 0);
}

TEST_F(JournalTest, ATornLastLineIsNoDamageThenOrLater) {
  for (std::size_t kept = last_line_; kept < whole_.size(); ++kept) {
    const std::size_t lost = whole_.size() - kept;
    for (const std::string& text :
         {whole_.substr(0, kept), whole_.substr(0, kept) + std::string(lost, '\0'),
          std::string(whole_).replace(last_line_, lost, lost, '\0')}) {
      EXPECT_EQ(damaged_lines_in(text), 0) << text;
      if (kept % 16 == 0) {
        open(root_).report(1, {{"later", 1}});
        EXPECT_EQ(damaged_lines_in(contents(folder_.journal())), 0) << text;
      }
    }
    // As release 0.1 went on after one.
    EXPECT_EQ(damaged_lines_in(whole_.substr(0, kept) + "\n" + whole_), 0) << kept;
  }
}

}  // namespace
}  // namespace waypost
