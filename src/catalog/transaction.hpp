// One save, from its first byte to the rename that publishes it.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "catalog/divergence.hpp"
#include "io/durable.hpp"

namespace waypost {

// Made by Catalog::begin, and ended by Catalog::commit. Until then nothing is visible, and
// destroying it removes what was written. Members throw IoError.
class Transaction {
 public:
  Transaction(Folder folder, Record record, Shape shape, Overwrite overwrite)
      : folder_(std::move(folder)),
        record_(std::move(record)),
        shape_(shape),
        overwrite_(overwrite) {}

  const Record& record() const { return record_; }
  // Where it will be.
  Path path() const { return folder_.path / record_.name; }

  // Takes the paths of the trained tensors that hold NaN, before the commit.
  void judge_divergence(const Inventory& inventory, std::span<const std::string> with_nan,
                        bool may_excuse = true) {
    waypost::judge_divergence(inventory, with_nan, record_, may_excuse);
  }

  // Writes the one file of Shape::File, which must embed `encode(record())`.
  void write(const Producer& produce);

  // The rest are for the shapes that have members.
  void write(const std::string& member, const Producer& produce);
  // Where another writer should put a member; call `adopt` when it has finished. An empty file
  // lies there already if the member replaces one, so that the new bytes are as private as the old.
  Path scratch_path_of(const std::string& member);
  // Syncs the member and takes its checksum.
  void adopt(const std::string& member);
  // Takes a whole folder on the same disk, with its synced members, for a Shape::Directory.
  void adopt_folder(const Path& written, std::vector<Member> members);

 private:
  friend class Catalog;

  // Durable on return.
  Entry publish();
  void publish_by_rename();
  void take_back();
  void publish_group();
  void note_dropped_members(const Path& manifest);
  const Path& scratch_for(const std::string& name);
  Path scratch_of_member(const std::string& member);
  Path replaced_by(const std::string& name) const;
  void enrol(const std::string& member);

  Folder folder_;
  Record record_;
  Shape shape_;
  Overwrite overwrite_;
  std::map<std::string, ScratchGuard> scratch_;  // By final name.
  // Lists the files of the group being replaced that the new one lacks, for `destroy`.
  std::optional<Path> dropped_;
};

// Makes a manifest durable and moves its members to their own names, if that is still to do.
void settle_members(const Folder& folder, const Record& record, Shape shape);

}  // namespace waypost
