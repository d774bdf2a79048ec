#include "catalog/integrity.hpp"

#include <utility>

#include "catalog/entry.hpp"
#include "catalog/state/manifest.hpp"
#include "format/reader.hpp"
#include "format/zip/reader.hpp"
#include "io/crc32.hpp"
#include "io/parallel_read.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kOldFileTailBytes = 256U << 10U;

// Empty if the file is the one that the member describes.
std::string member_problem(FileSystem& fs, const Path& path, const Member& member) {
  const bool present = fs.stat(path, Links::Resolve).has_value();
  return present && is_member(fs, path, member)
             ? ""
             : compose("member {} {}", quote(member.name),
                       present ? "does not match its checksum" : "is missing");
}

}  // namespace

Member describe_member(FileSystem& fs, const Path& path, std::string name) {
  const auto source = open_source(fs, path);
  Member member{std::move(name), source->size(), {}, ends_like_ours(*source)};
  const Extent whole{0, source->size()};
  member.checksum = member.has_trailer
                        ? source->read_string(source->size() - kCrcTextBytes, kCrcTextBytes)
                        : crc_text(read_extents(*source, {&whole, 1}, Checksums::Compute).front());
  return member;
}

Member describe_old_file(FileSystem& fs, const Path& path, std::string name) {
  const auto source = open_source(fs, path);
  const std::uint64_t size = std::min(source->size(), kOldFileTailBytes);
  const std::string tail = source->read_string(source->size() - size, size);
  return {std::move(name), source->size(), crc_text(crc32(bytes_of(tail))), false, {}, true};
}

bool is_member(FileSystem& fs, const Path& path, const Member& member) {
  const Member found = (member.imported ? describe_old_file : describe_member)(fs, path, {});
  return found.size == member.size && found.checksum == member.checksum;
}

std::optional<std::string> manifest_problem(FileSystem& fs, const Path& path) {
  const auto record = record_at(fs, path);
  if (!record) {
    return kUnreadableRecord;
  }
  const Folder above{fs, absolute_path(path).parent_path()};
  const Entry entry{absolute_path(path).filename(), Shape::Directory, *record, {}};
  for (const Member& member : record->members) {
    if (const std::string problem = member_problem(fs, member_path(above, entry, member), member);
        !problem.empty()) {
      return "its " + problem;
    }
  }
  return std::nullopt;
}

Report as_own_checkpoint(Report report) {
  if (std::exchange(report.foreign, false)) {
    report.problems.front().insert(0, "another file has taken the checkpoint's place: ");
  }
  return report;
}

Report verify_entry(const Folder& folder, const Entry& entry) {
  if (entry.shape == Shape::File) {
    return as_own_checkpoint(verify_file(folder.fs, folder.path / entry.name));
  }
  Report report{true, {}};
  // The journal may know the members of a record that cannot be read. It is damage all the same.
  if (!entry.lacks_manifest &&
      !read_manifest(folder.fs, anchor_path(folder, entry.name, entry.shape))) {
    report.problems.emplace_back(kUnreadableRecord);
  }
  for (const Member& member : entry.record.members) {
    const Path path = member_path(folder, entry, member);
    if (std::string problem = member_problem(folder.fs, path, member); !problem.empty()) {
      report.problems.push_back(std::move(problem));
    } else if (member.has_trailer ||
               member.imported) {  // The manifest's checksum covers only its end.
      const Report own = verify_file(folder.fs, path);
      report.checksummed = report.checksummed && (own.checksummed || !own.ok());
      for (const std::string& inner : own.problems) {
        report.problems.push_back(compose("member {}: {}", quote(member.name), inner));
      }
    }
  }
  return report;
}

}  // namespace waypost
