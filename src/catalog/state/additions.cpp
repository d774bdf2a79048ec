#include "catalog/state/additions.hpp"

#include <chrono>

#include "io/durable.hpp"
#include "io/process.hpp"
#include "value/messages.hpp"

namespace waypost {

std::string addition_name(std::uint64_t number) {
  return compose("{:020}-{}", number, random_id());
}

void Additions::refresh() {
  std::set<std::string> names;
  for (std::string& name : folder_.list_if_present(folder_.additions())) {
    if (!name.starts_with('.') && !stuck_.contains(name)) {
      names.insert(std::move(name));
    }
  }
  std::erase_if(files_, [&](const auto& file) { return !names.contains(file.first); });
  for (const std::string& name : names) {
    // One that is gone by now has been moved into the journal's file, which is read afterwards.
    if (auto text = files_.contains(name) ? std::nullopt
                                          : read_file(folder_.fs, folder_.additions() / name)) {
      files_.emplace(name, std::move(*text));
    }
  }
}

void Additions::add(const MetadataLock& /*lock*/, const std::string& lines) {
  const auto now_us =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  folder_.make_state_folder(folder_.additions());
  replace_file(folder_.fs, folder_.additions() / addition_name(static_cast<std::uint64_t>(now_us)),
               text_producer(lines), Scratch::Catalog);
}

void Additions::clear(const MetadataLock& /*lock*/) {
  for (; !files_.empty(); files_.erase(files_.begin())) {
    try {
      folder_.fs.remove(folder_.additions() / files_.begin()->first);
    } catch (const IoError& error) {
      if (!means_read_only(error)) {
        throw;
      }
      stuck_.insert(files_.begin()->first);
    }
  }
}

}  // namespace waypost
