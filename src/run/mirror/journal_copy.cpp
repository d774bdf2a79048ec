#include "run/mirror/journal_copy.hpp"

#include <algorithm>
#include <charconv>

#include "catalog/state/codec.hpp"
#include "io/durable.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kShortJournalBytes = 64U << 10U;
// This much is read again, to see that the file only grew.
constexpr std::uint64_t kOverlapBytes = 512;

}  // namespace

bool JournalCopy::is_downloaded() {
  bool whole = files_.has_whole(there_.journal());
  for (const std::string& name : there_.list_if_present(there_.additions())) {
    whole = files_.has_whole(there_.additions() / name) && whole;
  }
  return whole;
}

bool JournalCopy::read_text() {
  additions_.refresh();  // These come first, as they do for a Journal.
  const auto info = here_.stat(here_.journal());
  if (!info) {
    return false;
  }
  const auto source = open_source(here_.fs, here_.journal());
  const std::uint64_t overlap = std::min(file_bytes_, kOverlapBytes);
  text_.resize(file_bytes_);
  if (std::exchange(inode_, info->inode) != info->inode || file_bytes_ <= kShortJournalBytes ||
      source->read_string(file_bytes_ - overlap, overlap) != text_.substr(file_bytes_ - overlap)) {
    text_.clear();
    matched_.clear();
  }
  text_ += source->read_string(text_.size(), source->size());
  file_bytes_ = text_.rfind('\n') + 1;  // What follows is torn, or is being written.
  if (text_.size() > kShortJournalBytes || !additions_.files().empty()) {
    text_.resize(file_bytes_);
  }
  for (const auto& [name, lines] : additions_.files()) {
    text_ += lines;
  }
  return true;
}

std::optional<JournalCopy::Piece> JournalCopy::match(const Path& path, std::uint64_t begin,
                                                     std::string_view trailer) {
  const auto info = files_.stat(path, Links::Keep);
  if (!info || info->size <= trailer.size() || begin > text_.size()) {
    return std::nullopt;
  }
  const Piece piece{path, begin, begin + info->size - trailer.size()};
  if (const auto known = matched_.find(path); known != matched_.end() && known->second == info) {
    return piece;
  }
  if (piece.end > text_.size() ||
      read_file(files_, path) != text_.substr(begin, piece.end - begin).append(trailer)) {
    return std::nullopt;
  }
  if (piece.end <= file_bytes_) {
    matched_[path] = *info;
  }
  return piece;
}

std::vector<JournalCopy::Piece> JournalCopy::find_pieces() {
  std::erase_if(matched_, [&](const auto& each) { return !files_.stat(each.first, Links::Keep); });
  const auto start = match(there_.journal(), 0, shared_line());
  if (!start) {
    return {};
  }
  std::vector<Piece> pieces = {*start};
  for (const std::string& name : there_.list_if_present(there_.additions())) {  // By offset.
    std::uint64_t begin = 0;
    std::from_chars(name.data(), name.data() + name.size(), begin);
    const auto piece = match(there_.additions() / name, begin, {});
    if (piece && begin <= pieces.back().end && piece->end > pieces.back().end) {
      if (pieces.size() > 1 && begin == pieces.back().begin) {  // A merge was cut off.
        pieces.pop_back();
      }
      pieces.push_back(*piece);
    }
  }
  return pieces;
}

void JournalCopy::add_chores(Chores& chores) {
  if (!read_text()) {
    return;
  }
  const std::string key = files_.key_of(there_.journal());
  std::vector<Piece> pieces;
  if (text_.size() <= kShortJournalBytes) {
    if (read_file(files_, there_.journal()) != text_) {
      chores.writes.emplace_back(key, text_);
    }
  } else if (pieces = find_pieces(); pieces.empty()) {
    chores.writes.emplace_back(key, text_ + shared_line());
  } else if (std::uint64_t begin = pieces.back().end; begin < text_.size()) {
    while (pieces.size() > 1 && begin - pieces.back().begin < 2 * (text_.size() - begin)) {
      begin = pieces.back().begin;
      pieces.pop_back();
    }
    chores.writes.emplace_back(files_.key_of(there_.additions() / addition_name(begin)),
                               text_.substr(begin));
  }
  for (const std::string& name : there_.list_if_present(there_.additions())) {
    if (std::ranges::find(pieces, there_.additions() / name, &Piece::path) == pieces.end()) {
      chores.removals.push_back(files_.key_of(there_.additions() / name));
    }
  }
}

}  // namespace waypost
