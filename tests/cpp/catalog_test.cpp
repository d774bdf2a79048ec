#include "catalog/catalog.hpp"

#include "catalog/state/codec.hpp"
#include "format/torch/writer.hpp"
#include "io/parallel_write.hpp"
#include "support.hpp"

namespace waypost {
namespace {

Producer torch_file(const Value& value, std::string record = {}) {
  return [value, record = std::move(record)](Sink& sink) {
    Plan plan = plan_torch_file({value}, record);
    stream(plan, sink, nullptr);
  };
}

// Two members, of which another writer makes one, or a single file.
Checkpoint commit(Catalog& catalog, Draft draft, const std::string& tag) {
  const bool single = draft.shape == Shape::File;
  const auto transaction = catalog.begin(std::move(draft));
  const std::string& name = transaction->record().name;
  if (single) {
    transaction->write(torch_file(tag, encode(transaction->record())));
  } else {
    transaction->write(name + ".model", torch_file(tag));
    overwrite(transaction->scratch_path_of(name + ".txt"), tag);
    transaction->adopt(name + ".txt");
  }
  Checkpoint checkpoint = catalog.commit(*transaction);
  catalog.retirer().apply_retention();
  return checkpoint;
}

// Checks that every checkpoint is whole, and returns their tags.
Names tags_in(const Path& path) {
  Inventory inventory({real_file_system(), path});
  inventory.rescan();
  Names tags;
  for (const Entry& entry : inventory.entries()) {
    EXPECT_EQ(verify_entry(inventory.folder(), entry).problems, Names{}) << entry.name;
    const auto& members = entry.record.members;
    const auto member = [&](std::size_t i) {
      return member_path(inventory.folder(), entry, members[i]);
    };
    tags.push_back(load(members.empty() ? path / entry.name : member(0)).as_string());
    EXPECT_TRUE(members.empty() || contents(member(1)) == tags.back());
  }
  return tags;
}

CatalogOptions keep_one(Collision collision = Collision::Suffix) {
  return {"s{step}", "best", "latest", collision, {Last(1)}};
}

Draft draft_of(std::int64_t step, Shape shape = Shape::File) {
  return {step, {{"loss", static_cast<double>(step)}}, false, {}, shape};
}

class EachShape : public FolderTest, public testing::WithParamInterface<Shape> {
 protected:
  // Commits "old" and then "new", with one call failing, or with all from that one on, which is
  // what a kill comes to. False once `failing` is past the last call.
  bool try_with_failure(int failing, bool dies, Collision collision) {
    const Path path = root_ / (std::to_string(failing) + (dies ? "-killed" : "-failed"));
    HookedFileSystem fs;
    fs.drops_sync = [](const Path& /*path*/) { return true; };  // Only a power cut would tell.
    int calls = 0;
    bool acknowledged = false;
    {
      Catalog catalog(fs, path, keep_one(collision));
      commit(catalog, draft_of(1, GetParam()), "old");
      fs.hook = [&](const std::string& call, const Path& where) {
        if (++calls == failing || (dies && calls > failing)) {
          throw IoError(EIO, where, call);
        }
      };
      try {
        commit(catalog, draft_of(collision == Collision::Replace ? 1 : 2, GetParam()), "new");
        acknowledged = true;
      } catch (const IoError&) {
        EXPECT_GE(calls, failing);
      }
    }
    take_warnings();
    const Names tags = tags_in(path);
    EXPECT_TRUE(!tags.empty() && (tags.back() == "new" || !acknowledged)) << failing;

    fs.hook = {};
    Catalog reopened(fs, path, keep_one(collision));
    EXPECT_EQ(tags_in(path), tags) << failing;
    commit(reopened, draft_of(3, GetParam()), "next");
    const Names expected =
        GetParam() == Shape::Group ? Names{"s3.model", "s3.txt"} : Names{"latest", "s3"};
    EXPECT_EQ(names_in(path), expected) << failing;
    return calls >= failing;
  }
};

TEST_P(EachShape, AFailureOrKillAtAnyCallLosesNothingAcknowledged) {
  for (const bool dies : {false, true}) {
    int failing = 1;
    while (try_with_failure(failing, dies, Collision::Suffix)) {
      ++failing;
    }
    EXPECT_GT(failing, 20);
  }
}

TEST_P(EachShape, ReplacingLeavesTheOldOrTheNewAndNeverAMix) {
  if (GetParam() == Shape::Directory) {
    Catalog catalog(real_file_system(), root_, keep_one(Collision::Replace));
    commit(catalog, draft_of(1, Shape::Directory), "old");
    EXPECT_THROW(catalog.begin(draft_of(1, Shape::Directory)), IoError);
    return;
  }
  int failing = 1;
  while (try_with_failure(failing, true, Collision::Replace)) {
    ++failing;
  }
  EXPECT_GT(failing, 10);
}

TEST_P(EachShape, ATransactionThatIsDroppedLeavesNothing) {
  Catalog catalog(real_file_system(), root_, keep_one());
  {
    const auto transaction = catalog.begin(draft_of(1, GetParam()));
    if (GetParam() == Shape::File) {
      transaction->write(torch_file("x"));
    } else {
      transaction->write("member", torch_file("x"));
      EXPECT_THROW(transaction->scratch_path_of("../outside"), UsageError);
    }
    EXPECT_EQ(tags_in(root_), Names{});
  }
  EXPECT_EQ(names_in(root_), Names{});
}

// Changes a byte of the saved value. Rot leaves the file's time as it was, and a rewrite does not.
void alter(const Catalog& catalog, const std::string& name, bool rots) {
  const Entry& entry = *catalog.inventory().find(name);
  const Folder& folder = catalog.inventory().folder();
  const Path file = entry.shape == Shape::File
                        ? folder.path / name
                        : member_path(folder, entry, entry.record.members.front());
  const auto written = std::filesystem::last_write_time(file);
  std::string bytes = contents(file);
  bytes[bytes.find("tag")] ^= 1;
  overwrite(file, bytes);
  std::filesystem::last_write_time(file, written + std::chrono::seconds(rots ? 0 : 1));
}

TEST_P(EachShape, DamageIsRememberedThroughEveryRescan) {
  Catalog catalog(real_file_system(), root_, {"s{step}"});
  commit(catalog, draft_of(1, GetParam()), "tag");
  alter(catalog, "s1", true);
  Inventory& inventory = catalog.inventory();
  inventory.set_integrity("s1",
                          Integrity::from(verify_entry(inventory.folder(), *inventory.find("s1"))));
  catalog.rescan();
  EXPECT_TRUE(inventory.find("s1")->integrity.is_damaged());
}

TEST_P(EachShape, AWriterNoticesThatASurvivorWasRewritten) {
  Catalog catalog(real_file_system(), root_, {"s{step}", "", "", Collision::Suffix, {Last(2)}});
  commit(catalog, draft_of(1, GetParam()), "tag");
  commit(catalog, draft_of(2, GetParam()), "tag");
  alter(catalog, "s2", false);
  commit(catalog, draft_of(3, GetParam()), "tag");
  EXPECT_NE(take_warnings().find("damaged"), std::string::npos);
  EXPECT_NE(catalog.inventory().find("s1"), nullptr);
}

TEST_P(EachShape, AWriterHeedsDamageThatAnotherProcessFound) {
  Catalog catalog(real_file_system(), root_, {"s{step}", "", "", Collision::Suffix, {Last(2)}});
  commit(catalog, draft_of(1, GetParam()), "tag");
  commit(catalog, draft_of(2, GetParam()), "tag");
  alter(catalog, "s2", true);
  Inventory other({real_file_system(), root_});
  other.rescan();
  Retirer(other).record_integrity("s2", Integrity::damaged("it has rotted"));
  commit(catalog, draft_of(3, GetParam()), "tag");
  EXPECT_NE(catalog.inventory().find("s1"), nullptr);
}

INSTANTIATE_TEST_SUITE_P(Catalog, EachShape,
                         testing::Values(Shape::File, Shape::Directory, Shape::Group));

using CatalogTest = FolderTest;

TEST_F(CatalogTest, ACommitSyncsRenamesSyncsLinksAndOnlyThenRetires) {
  HookedFileSystem fs;
  Catalog catalog(fs, root_, keep_one());
  commit(catalog, draft_of(1), "old");
  Names calls;
  fs.hook = [&](const std::string& call, const Path& path) {
    const std::string name = path == root_ ? "folder" : path.filename().native();
    const bool changes = call.starts_with("sync") || call == "rename" || call == "remove";
    if (changes && (path == root_ || path.parent_path() == root_) && name != ".waypost") {
      calls.push_back(call + " " + name.substr(0, name.find('.', 1)));
    }
  };
  commit(catalog, draft_of(2), "new");
  EXPECT_EQ(calls, (Names{"sync .s2", "rename s2", "syncdir folder", "rename latest",
                          "syncdir folder", "rename .s1", "syncdir folder", "remove .s1"}));
}

TEST_F(CatalogTest, AMemberOfAnotherSaveIsDamage) {
  Catalog catalog(real_file_system(), root_, {"s{step}"});
  commit(catalog, draft_of(1, Shape::Directory), "one");
  commit(catalog, draft_of(2, Shape::Directory), "two");
  overwrite(root_ / "s1" / "s1.model", contents(root_ / "s2" / "s2.model"));
  overwrite(root_ / "s2" / "s2.txt", "one");
  for (const Entry& entry : catalog.inventory().entries()) {
    EXPECT_EQ(verify_entry(catalog.inventory().folder(), entry).problems.size(), 1);
  }
}

TEST_F(CatalogTest, WithoutSymlinksBestIsACopy) {
  HookedFileSystem fs;
  fs.hook = [](const std::string& call, const Path& path) {
    if (call == "symlink") {
      throw IoError(EPERM, path, call);
    }
  };
  Catalog catalog(fs, root_,
                  {"s{step}", "best", "latest", Collision::Suffix, {Best(1, "loss", Mode::Max)}});
  commit(catalog, draft_of(1), "one");
  commit(catalog, draft_of(2), "two");
  EXPECT_EQ(names_in(root_), (Names{"best", "s2"}));
  EXPECT_EQ(contents(root_ / "best"), contents(root_ / "s2"));
}

TEST_F(CatalogTest, WithoutWorkingLocksItWarnsAndStillRefusesASecondWriter) {
  HookedFileSystem refusing;
  refusing.hook = [](const std::string& call, const Path& path) {
    if (call == "lock") {
      throw IoError(ENOLCK, path, call);
    }
  };
  HookedFileSystem pretending;
  pretending.fakes_locks = true;
  Catalog first(refusing, root_, {"s{step}"});
  EXPECT_NE(take_warnings().find("locks do not work"), std::string::npos);
  const auto slow = first.begin(draft_of(1));
  slow->write(torch_file("slow", encode(slow->record())));

  EXPECT_THROW(Catalog(pretending, root_, {"s{step}"}), BusyError);
  first.commit(*slow);
  EXPECT_EQ(tags_in(root_), Names{"slow"});
}

TEST_F(CatalogTest, AFolderThatCannotRenameIsRefusedWhenOpened) {
  HookedFileSystem fs;
  fs.hook = [](const std::string& call, const Path& path) {
    if (call == "rename") {
      throw IoError(ENOSYS, path, call);
    }
  };
  EXPECT_THROW(Catalog(fs, root_, {}), IoError);
  EXPECT_EQ(names_in(root_), Names{});
}

TEST_F(CatalogTest, ARemovalThatFailsWarnsAndIsTriedAgain) {
  HookedFileSystem fs;
  Catalog catalog(fs, root_, keep_one());
  commit(catalog, draft_of(1), "one");
  fs.hook = [](const std::string& call, const Path& path) {
    if (call == "remove") {
      throw IoError(EBUSY, path, call);
    }
  };
  commit(catalog, draft_of(2), "two");
  EXPECT_NE(take_warnings().find("put off"), std::string::npos);
  EXPECT_EQ(tags_in(root_), Names{"two"});
  fs.hook = {};
  commit(catalog, draft_of(3), "three");
  EXPECT_EQ(names_in(root_), (Names{"latest", "s3"}));
}

TEST_F(CatalogTest, AScanThatFailsHalfwayRetiresNothingWrongly) {
  HookedFileSystem fs;
  Catalog catalog(fs, root_, {"s{step}", "", "", Collision::Suffix, {Last(3)}});
  for (const int step : {1, 2, 3}) {
    commit(catalog, draft_of(step), std::to_string(step));
  }
  for (const char* failing : {"s1", "s2", "s3"}) {
    fs.hook = [&](const std::string& call, const Path& path) {
      if (path.filename() == failing) {
        throw IoError(ESTALE, path, call);
      }
    };
    EXPECT_THROW(catalog.rescan(), IoError);
    EXPECT_EQ(catalog.inventory().current().size(), 3);
  }
  fs.hook = {};
  commit(catalog, draft_of(4), "4");
  EXPECT_EQ(tags_in(root_), (Names{"2", "3", "4"}));
}

TEST_F(CatalogTest, ANewerFormatIsNotTakenForDamage) {
  Plan plan = plan_torch_file({"x"}, R"({"version": 2})");
  write_new_file(real_file_system(), root_ / "s1",
                 [&](Sink& sink) { stream(plan, sink, nullptr); });
  try {
    const Catalog catalog(real_file_system(), root_, keep_one());
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("upgrade Waypost"), std::string::npos);
  }
}

TEST_F(CatalogTest, SelectingTheBestBreaksTiesAsTheFolderDoes) {
  CatalogOptions options;
  options.convention = {"scored", Best(1, "score", Mode::Min), true};
  Catalog catalog(real_file_system(), root_, options);
  commit(catalog, {1, {{"score", 0.5}}}, "earlier");
  const Checkpoint later = commit(catalog, {2, {{"score", 0.5}}}, "later");

  const RunView view = open(root_);
  EXPECT_EQ(view.best().value_or(Checkpoint()).path, later.path);
  EXPECT_EQ(view.pin(Which::Best).path, later.path);
}

}  // namespace
}  // namespace waypost
