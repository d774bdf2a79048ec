// What a SimulatedDisk has made durable, and what is left of the rest after a crash.
#include <algorithm>
#include <random>

#include "io/durable.hpp"
#include "simulated_disk.hpp"

namespace waypost {

SimulatedDisk::SimulatedDisk(const SimulatedDisk& other) {
  const std::lock_guard lock(other.mutex_);
  nodes_ = other.nodes_;
  unsynced_ = other.unsynced_;
  version_ = other.version_;
}

SimulatedDisk::Node& SimulatedDisk::edit(Inode inode) {
  if (nodes_[inode].use_count() > 1) {
    nodes_[inode] = std::make_shared<Node>(*nodes_[inode]);
  }
  return *nodes_[inode];
}

void SimulatedDisk::apply(const Change& made, std::string& bytes,
                          std::map<std::string, Inode>& names) {
  for (const auto& [name, inode] : made.names) {
    if (inode == kNone) {
      names.erase(name);
    } else {
      names[name] = inode;
    }
  }
  bytes.resize(std::max<std::size_t>(bytes.size(), made.offset + made.bytes.size()));
  bytes.replace(made.offset, made.bytes.size(), made.bytes);
}

void SimulatedDisk::change(Change made) {
  Node& node = edit(made.inode);
  apply(made, node.bytes, node.names);
  node.modified_ns = static_cast<std::int64_t>(++version_);
  unsynced_.push_back(std::make_shared<const Change>(std::move(made)));
}

void SimulatedDisk::sync(Inode inode) {
  for (const auto& made : unsynced_) {
    if (made->inode == inode) {
      Node& node = edit(inode);
      apply(*made, node.durable_bytes, node.durable_names);
      ++version_;
    }
  }
  std::erase_if(unsynced_, [&](const auto& made) { return made->inode == inode; });
}

void SimulatedDisk::lose_unsynced_writes(const Path& path) {
  const std::lock_guard lock(mutex_);
  const Inode inode = existing(path, FileType::Regular);
  std::erase_if(unsynced_, [&](const auto& made) { return made->inode == inode; });
  ++version_;
}

void SimulatedDisk::flip_bit(const Path& path, std::size_t offset) {
  const std::lock_guard lock(mutex_);
  const Inode inode = existing(path, FileType::Regular);
  sync(inode);
  Node& node = edit(inode);
  node.durable_bytes.at(offset) = node.bytes.at(offset) ^= 1;
  ++version_;
}

SimulatedDisk SimulatedDisk::after_power_cut(const std::function<Fate(bool)>& decide,
                                             std::uint32_t seed) const {
  std::minstd_rand random(seed + 1);
  SimulatedDisk disk(*this);
  for (const auto& made : disk.unsynced_) {
    const Fate fate = decide(made == disk.unsynced_.back());
    if (fate == Fate::Dropped) {
      continue;
    }
    Change part = *made;
    if (fate == Fate::Torn && !part.bytes.empty()) {
      const std::size_t edge = random() % part.bytes.size();
      if (random() % 2 == 0) {
        part.bytes.resize(edge);
      } else {  // The size reached the disk, and the first blocks are zeros or stale.
        part.bytes.replace(0, edge + 1, edge + 1, edge % 2 == 0 ? '\0' : '\xEE');
      }
    }
    Node& node = disk.edit(part.inode);
    apply(part, node.durable_bytes, node.durable_names);
  }
  disk.unsynced_.clear();
  for (Inode inode = kRoot; inode < disk.nodes_.size(); ++inode) {
    const Node& old = *disk.nodes_[inode];
    if (old.bytes != old.durable_bytes || old.names != old.durable_names) {
      Node& node = disk.edit(inode);
      const auto kept = static_cast<std::size_t>(
          std::mismatch(node.durable_bytes.begin(), node.durable_bytes.end(), node.bytes.begin())
              .first -
          node.durable_bytes.begin());
      node.tears += kept < node.durable_bytes.size() ? " torn at " + std::to_string(kept) : "";
      node.bytes = node.durable_bytes;
      node.names = node.durable_names;
    }
  }
  return disk;
}

std::uint64_t SimulatedDisk::version() const {
  const std::lock_guard lock(mutex_);
  return version_;
}

std::string without_scratch_id(const std::string& name) {
  if (name.find(',') != std::string::npos) {  // A claim, which matters only to other machines.
    return name.find(",00000000,") == std::string::npos ? name.substr(0, name.find(',')) : "";
  }
  if (name.starts_with("0000") || name.starts_with(".0000")) {
    return name.starts_with('.') ? ".addition~" : "addition";
  }
  if (!is_scratch_name(name, Scratch::Catalog) && !is_scratch_name(name, Scratch::File)) {
    return name;
  }
  return name.substr(0, name.rfind('.', name.rfind('.') - 1)) + "~";
}

std::string SimulatedDisk::outline_of(Inode inode) const {
  const Node& node = *nodes_[inode];
  if (node.type != FileType::Directory) {
    return node.type == FileType::Symlink ? "-> " + node.bytes
                                          : std::to_string(node.bytes.size()) + node.tears;
  }
  std::string text = "{";
  for (const auto& [name, child] : node.names) {
    if (const std::string plain = without_scratch_id(name); !plain.empty()) {
      text.append(plain).append(" ").append(outline_of(child)).append(", ");
    }
  }
  return text + "}";
}

std::string SimulatedDisk::outline() const {
  const std::lock_guard lock(mutex_);
  return outline_of(kRoot);
}

std::string SimulatedDisk::outline_with_unsynced() const {
  const std::lock_guard lock(mutex_);
  std::string text = outline_of(kRoot) + " unsynced:";
  for (const auto& made : unsynced_) {
    for (const auto& [name, inode] : made->names) {
      if (name.find(',') == std::string::npos) {  // Claims are never synced.
        text.append(inode == kNone ? " -" : " +").append(without_scratch_id(name));
      }
    }
    text += made->names.empty() ? " " + std::to_string(made->bytes.size()) + " bytes" : "";
  }
  for (const auto& node : nodes_) {  // Tells writes that were lost from those that were synced.
    text += node->bytes != node->durable_bytes ? "!" : "";
  }
  return text;
}

}  // namespace waypost
