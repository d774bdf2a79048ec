#include "store/table.hpp"

#include <algorithm>
#include <bit>

namespace waypost::shm {
namespace {

enum class Verb : std::uint8_t { Put, Add, Erase, Clear, Floor, Require };

void put_sized(std::string& out, std::string_view text) {
  put<std::uint64_t>(out, text.size());
  out += text;
}

std::string_view take_sized(Cursor& from) { return from.take(from.get<std::uint64_t>()); }

double real_of(const Item& number) {
  return number.form == Item::Form::Int
             ? static_cast<double>(static_cast<std::int64_t>(number.number))
             : std::bit_cast<double>(number.number);
}

Effects::Refusal add_items(const Item& base, const Item& delta, Item& sum) {
  if (base.form != Item::Form::Int && base.form != Item::Form::Float) {
    return Effects::Refusal::NotNumber;
  }
  if (base.form == Item::Form::Float || delta.form == Item::Form::Float) {
    sum = {Item::Form::Float, std::bit_cast<std::uint64_t>(real_of(base) + real_of(delta))};
    return Effects::Refusal::None;
  }
  std::int64_t total = 0;
  if (__builtin_add_overflow(static_cast<std::int64_t>(base.number),
                             static_cast<std::int64_t>(delta.number), &total)) {
    return Effects::Refusal::Overflow;
  }
  sum = {Item::Form::Int, static_cast<std::uint64_t>(total)};
  return Effects::Refusal::None;
}

}  // namespace

void Commands::put(std::string_view key, const Item* item, std::string_view points,
                   std::uint64_t least_version) {
  waypost::put<Verb>(bytes_, Verb::Put);
  put_sized(bytes_, key);
  waypost::put<std::uint64_t>(bytes_, least_version);
  put_sized(bytes_, points);
  waypost::put<bool>(bytes_, item != nullptr);
  if (item != nullptr) {
    put_item(bytes_, *item);
  }
}

void Commands::add(std::string_view key, const Item& delta) {
  waypost::put<Verb>(bytes_, Verb::Add);
  put_sized(bytes_, key);
  put_item(bytes_, delta);
}

void Commands::require(std::string_view key, std::uint64_t version) {
  waypost::put<Verb>(bytes_, Verb::Require);
  put_sized(bytes_, key);
  waypost::put<std::uint64_t>(bytes_, version);
}

void Commands::erase(std::string_view key) {
  waypost::put<Verb>(bytes_, Verb::Erase);
  put_sized(bytes_, key);
}

void Commands::clear() { waypost::put<Verb>(bytes_, Verb::Clear); }

void Commands::raise_floor(std::uint64_t version) {
  waypost::put<Verb>(bytes_, Verb::Floor);
  waypost::put<std::uint64_t>(bytes_, version);
}

Effects Table::apply(std::string_view commands) {
  Effects effects;
  for (Cursor from(commands, "a store's log"); from.remaining() > 0;) {
    switch (from.get<Verb>()) {
      case Verb::Put:
        put(from, effects);
        break;
      case Verb::Add:
        add(from, effects);
        break;
      case Verb::Erase:
        if (const auto row = rows_.find(std::string(take_sized(from))); row != rows_.end()) {
          erase(row, effects);
        } else {
          effects.refusal = Effects::Refusal::Absent;
        }
        break;
      case Verb::Clear:
        for (auto row = rows_.begin(); row != rows_.end();) {
          row = erase(row, effects);
        }
        break;
      case Verb::Floor:
        floor_ = std::max(floor_, from.get<std::uint64_t>());
        break;
      case Verb::Require:
        if (const Row* row = find(std::string(take_sized(from)));
            from.get<std::uint64_t>() != (row == nullptr ? 0 : row->version)) {
          effects.refusal = Effects::Refusal::Stale;
          return effects;
        }
        break;
    }
  }
  return effects;
}

Table::Row& Table::revise(const std::string& key, std::uint64_t least_version) {
  const auto [found, fresh] = rows_.try_emplace(key);
  Row& row = found->second;
  if (fresh) {
    row.version = floor_;
    row.order = next_order_++;
  }
  row.version = std::max(row.version + 1, least_version);
  return row;
}

void Table::put(Cursor& from, Effects& effects) {
  const std::string key(take_sized(from));
  Row& row = revise(key, from.get<std::uint64_t>());
  row.points += take_sized(from);
  if (from.get<bool>()) {
    Item item = take_item(from);
    if (row.item && row.item->block != 0) {
      effects.retired.push_back({key, row.item->block, item.block != 0});
    }
    row.item = std::move(item);
  }
}

void Table::add(Cursor& from, Effects& effects) {
  static const Item zero{Item::Form::Int};
  const std::string key(take_sized(from));
  const Row* row = find(key);
  effects.refusal =
      add_items(row != nullptr && row->item ? *row->item : zero, take_item(from), effects.sum);
  if (effects.refusal == Effects::Refusal::None) {
    revise(key, 0).item = effects.sum;
  }
}

Table::Rows::iterator Table::erase(Rows::iterator row, Effects& effects) {
  floor_ = std::max(floor_, row->second.version);
  effects.erased_bytes += row->second.points.size();
  if (const auto& item = row->second.item; item && item->block != 0) {
    effects.retired.push_back({row->first, item->block, false});
  }
  return rows_.erase(row);
}

Commands Table::snapshot() const {
  Commands commands;
  for (const auto* entry : rows()) {
    const Row& row = entry->second;
    commands.put(entry->first, row.item ? &*row.item : nullptr, row.points, row.version);
  }
  commands.raise_floor(floor_);  // Last, or it would raise the versions above.
  return commands;
}

const Table::Row* Table::find(const std::string& key) const {
  const auto found = rows_.find(key);
  return found == rows_.end() ? nullptr : &found->second;
}

std::vector<const Table::Rows::value_type*> Table::rows() const {
  std::vector<const Rows::value_type*> ordered;
  ordered.reserve(rows_.size());
  for (const auto& entry : rows_) {
    ordered.push_back(&entry);
  }
  std::ranges::sort(ordered, {}, [](const auto* entry) { return entry->second.order; });
  return ordered;
}

}  // namespace waypost::shm
