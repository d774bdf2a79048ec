// The run's history on disk: checksummed lines, one for each Event. They lie in the journal's own
// file, and in additions to it.
//
// A line is synced before the next is written, so a crash can tear only the last. A torn line was
// never acknowledged, and is dropped. Any other line that cannot be read is damaged: what it said
// is lost, and it stays, as the sign of that, until `repair`.
//
// No two machines append to one file. Once the journal has been changed through a shared mount, a
// process appends only to a file that it has made itself, and that nobody has changed since. The
// folder's writer makes one, as a copy of the last. Any other process leaves an addition, which
// the next append moves into the file.
#pragma once

#include "catalog/state/additions.hpp"
#include "catalog/state/history.hpp"
#include "catalog/state/skimming.hpp"

namespace waypost {

class Journal : public History {
 public:
  enum class Role : std::uint8_t { Visitor, Writer };

  explicit Journal(const Folder& folder, Role role = Role::Visitor)
      : folder_(folder), role_(role), additions_(folder) {}

  // Reads the lines added since the last call.
  void refresh();
  // From now on, the saves of checkpoints that are gone may be left out. This is for one quick look
  // at what the folder has, after which nothing may be changed through this object.
  void skim() { skimmer_.emplace(folder_); }

  // Gives each report and finding its order.
  void append(const MetadataLock& lock, std::span<const Event> events);
  void append(const MetadataLock& lock, const Event& event) { append(lock, {&event, 1}); }
  // Makes what was appended durable.
  void sync(const MetadataLock& lock);
  // Durably adds a line that counts as damaged, as the sign of a loss that would not show
  // otherwise.
  void add_damaged_line(const MetadataLock& lock, std::string_view text);
  // Durably adds the Shared event, unless it is there, so that release 0.1 refuses the folder.
  void raise_version(const MetadataLock& lock);
  // Durably drops the damaged lines.
  void repair(const MetadataLock& lock);

  std::vector<std::string> damaged_lines() const;

 private:
  // All that is known of one file, which is forgotten when another takes its name.
  struct Read {
    FileInfo info{};
    std::uint64_t settled_bytes = 0;  // What follows is torn, or lacks its line end.
    std::uint64_t synced_bytes = 0;
    bool name_synced = false;
    bool has_tail = false;
    std::string tail_to_keep{};  // With a line end. Empty if the tail is torn.
    std::string last_line{};
    std::size_t longest_line = 0;
    std::map<std::uint64_t, std::string> damaged{};  // By their offsets in the file.
    // The additions that were read, with their damaged lines.
    std::map<std::string, std::vector<std::string>> additions{};
  };

  void refresh_file();
  bool continues_what_was_read(const FileInfo& info) const;
  void read_lines(std::uint64_t size_bytes);
  void read_additions();
  void forget();

  bool is_shared() const;
  bool may_append() const;
  std::vector<std::string> lines_of_additions() const;
  void append_line(const std::string& line);
  void sync_contents(File& file);
  std::string untorn_text() const;
  void replace(const MetadataLock& lock, std::string text, const std::string& new_lines);

  Folder folder_;
  Role role_;
  Additions additions_;
  Read read_;
  std::optional<Skimmer> skimmer_;
  // The file's size and last line as this object left them.
  std::optional<std::pair<std::uint64_t, std::string>> own_end_;
};

}  // namespace waypost
