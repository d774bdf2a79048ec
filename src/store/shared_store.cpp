#include <array>

#include "store/payload.hpp"
#include "store/pull.hpp"
#include "store/state.hpp"
#include "waypost/store.hpp"

namespace waypost {

using shm::Store;

struct SharedStore::Handle {
  explicit Handle(std::shared_ptr<Store> opened) : store(std::move(opened)) {}

  std::shared_ptr<Store> store;
  shm::Puller puller;
};

SharedStore::SharedStore() : handle_(std::make_shared<Handle>(Store::create(std::nullopt))) {}

SharedStore::SharedStore(const std::string& name)
    : handle_(std::make_shared<Handle>(Store::create(name))) {}

SharedStore SharedStore::open(const std::string& name) {
  return SharedStore(std::make_shared<Handle>(Store::join(name)));
}

const std::string& SharedStore::name() const { return handle_->store->name(); }

void SharedStore::set(const std::string& key, const Value& value) {
  handle_->store->write(std::array{Store::Field{key, value}}, nullptr);
}

std::optional<Value> SharedStore::get(const std::string& key) const {
  std::optional<Value> value = view(key);
  if (value) {
    shm::copy_out(*value);
  }
  return value;
}

bool SharedStore::contains(const std::string& key) const { return handle_->store->contains(key); }

bool SharedStore::erase(const std::string& key) { return handle_->store->erase(key); }

std::vector<std::string> SharedStore::keys() const {
  return handle_->store->keys(Store::Parts::Values);
}

void SharedStore::update(const Dict& values) {
  handle_->store->write(shm::to_fields(values), nullptr);
}

Dict SharedStore::get_many(const std::vector<std::string>& keys) const {
  Dict values;
  for (const Store::Field& field : handle_->store->read(&keys, Store::Parts::Values)) {
    shm::copy_out(*field.value);
    values.set(field.key, *field.value);
  }
  return values;
}

Value SharedStore::increment(const std::string& key, const Value& delta) {
  return handle_->store->increment(key, delta);
}

void SharedStore::append(const std::string& key, const Value& value, const Value& t) {
  handle_->store->write(std::array{Store::Field{key, {}, {{t, value}}}}, nullptr);
}

std::vector<std::pair<Value, Value>> SharedStore::series(const std::string& key) const {
  std::vector<Store::Field> fields = handle_->store->read_one(key, Store::Parts::Points);
  return fields.empty() ? std::vector<std::pair<Value, Value>>() : std::move(fields.front().points);
}

std::vector<std::string> SharedStore::series_keys() const {
  return handle_->store->keys(Store::Parts::Points);
}

std::uint64_t SharedStore::version(const std::string& key) const {
  return handle_->store->version(key);
}

std::uint64_t SharedStore::wait(const std::string& key, std::uint64_t newer_than,
                                std::optional<Seconds> timeout) const {
  return handle_->store->wait(key, newer_than, timeout);
}

bool SharedStore::pull(const std::string& key, const Value& into) {
  return handle_->puller.pull(*handle_->store, key, into);
}

std::optional<Value> SharedStore::view(const std::string& key) const {
  return handle_->store->view(key);
}

Value SharedStore::state_dict() const {
  return to_state_dict(handle_->store->read(nullptr, Store::Parts::Both));
}

void SharedStore::load_state_dict(const Value& state) {
  handle_->store->write(shm::from_state_dict(state), nullptr, true);
}

void SharedStore::close() { handle_->store->close(); }

}  // namespace waypost
