#include "store/state.hpp"

#include <unordered_map>

#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost::shm {
namespace {

const std::string& store_key(const Value& key) {
  if (key.kind() != Kind::String) {
    fail<UsageError>("a store's keys are strings, and {} is {}", quote(key_text(key)),
                     kind_name(key.kind()));
  }
  return key.as_string();
}

const Dict* dict_under(const Dict* parent, const char* key) {
  const Value* found = parent != nullptr ? parent->find(key) : nullptr;
  return found != nullptr ? found->get_if<Dict>() : nullptr;
}

[[noreturn]] void refuse_series() {
  fail<MismatchError>("{} must map each name to a list of (t, value) pairs", quote(kSeriesKey));
}

void read_points(const Value& list, Store::Field& field) {
  const auto* points = items_of(list);
  if (points == nullptr) {
    refuse_series();
  }
  for (const Value& point : *points) {
    const auto* pair = items_of(point);
    if (pair == nullptr || pair->size() != 2) {
      refuse_series();
    }
    field.points.emplace_back(pair->front(), pair->back());
  }
}

}  // namespace

Value to_series(std::span<const Store::Field> fields) {
  List points;
  for (const Store::Field& field : fields) {
    for (const auto& [time, value] : field.points) {
      points.items.emplace_back(Tuple{{time, value}});
    }
  }
  return points;
}

Dict to_value_dict(std::span<const Store::Field> fields) {
  Dict values;
  for (const Store::Field& field : fields) {
    if (field.value) {
      values.entries.emplace_back(field.key, *field.value);
    }
  }
  return values;
}

Value to_state_dict(std::span<const Store::Field> fields) {
  Dict state = to_value_dict(fields);
  Dict series;
  Dict versions;
  for (const Store::Field& field : fields) {
    if (!field.points.empty()) {
      series.entries.emplace_back(field.key, to_series({&field, 1}));
    }
    versions.entries.emplace_back(field.key, field.version);
  }
  if (!series.entries.empty()) {
    state.entries.emplace_back(std::string(kSeriesKey), std::move(series));
  }
  state.ordered = true;
  state.attributes = Dict{{"_metadata", Dict{{"versions", std::move(versions)}}}};
  return state;
}

std::vector<Store::Field> to_fields(const Dict& values) {
  std::vector<Store::Field> fields;
  fields.reserve(values.entries.size());
  for (const auto& [key, value] : values.entries) {
    fields.push_back({store_key(key), value});
  }
  return fields;
}

std::vector<Store::Field> from_state_dict(const Value& state) {
  const auto* all = state.get_if<Dict>();
  if (all == nullptr) {
    fail<MismatchError>("a store's state is a dict, and this is {}", kind_name(state.kind()));
  }
  std::vector<Store::Field> fields = to_fields(*all);
  std::erase_if(fields, [](const Store::Field& field) { return field.key == kSeriesKey; });
  std::unordered_map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    places.emplace(fields[i].key, i);
  }
  if (const Value* series = all->find(std::string(kSeriesKey))) {
    if (series->kind() != Kind::Dict) {
      refuse_series();
    }
    for (const auto& [key, points] : series->as<Dict>().entries) {
      const auto [place, fresh] = places.try_emplace(store_key(key), fields.size());
      read_points(points,
                  fresh ? fields.emplace_back(Store::Field{place->first}) : fields[place->second]);
    }
  }
  const Dict* metadata = dict_under(all->attributes.get_if<Dict>(), "_metadata");
  if (const Dict* versions = dict_under(metadata, "versions")) {
    for (const auto& [key, version] : versions->entries) {
      const auto place = places.find(store_key(key));
      if (place != places.end() && version.as_int() > 0) {
        fields[place->second].version = static_cast<std::uint64_t>(version.as_int());
      }
    }
  }
  return fields;
}

}  // namespace waypost::shm
