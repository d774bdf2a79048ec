#include "waypost/value.hpp"

#include <algorithm>
#include <array>

#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

bool same_key(const Value& a, const Value& b) {
  if (a.kind() != b.kind()) {
    return false;
  }
  switch (a.kind()) {
    case Kind::Bool:
      return a.as_bool() == b.as_bool();
    case Kind::Int:
      return a.as_int() == b.as_int();
    case Kind::Float:
      return a.as_float() == b.as_float();
    case Kind::String:
      return a.as_string() == b.as_string();
    default:
      return a.identity() == b.identity();
  }
}

}  // namespace

std::string_view kind_name(Kind kind) {
  static constexpr std::array<std::string_view, 13> kNames = {
      "None",   "a bool",  "an int", "a float",  "a big int",           "a string", "bytes",
      "a list", "a tuple", "a dict", "a tensor", "a class or function", "an object"};
  return kNames.at(static_cast<std::size_t>(kind));
}

Value::Value(std::string text)
    : kind_(Kind::String), node_(std::make_shared<std::string>(std::move(text))) {}

Value& Value::operator=(Value other) noexcept {
  std::swap(kind_, other.kind_);
  integer_ = other.integer_;
  real_ = other.real_;
  node_.swap(other.node_);
  return *this;
}

void Value::widen_unsigned() {
  std::string bytes(reinterpret_cast<const char*>(&integer_), sizeof integer_);
  *this = BigInt{bytes + '\0'};
}

// A file can nest values deeply enough to overflow the stack, so deep nodes wait in a list.
void Value::release() noexcept {
  thread_local unsigned depth = 0;
  thread_local std::vector<std::shared_ptr<void>>* postponed = nullptr;
  if (kind_ < Kind::List || node_.use_count() > 1) {
    return;
  }
  if (depth > 64) {
    postponed->push_back(std::move(node_));
    return;
  }
  std::vector<std::shared_ptr<void>> waiting;
  if (depth++ == 0) {
    postponed = &waiting;
  }
  node_.reset();
  while (!waiting.empty()) {
    const std::shared_ptr<void> next = std::move(waiting.back());
    waiting.pop_back();
  }
  if (--depth == 0) {
    postponed = nullptr;
  }
}

void Value::expect(Kind kind) const {
  if (kind_ != kind) {
    fail<MismatchError>("expected {}, found {}", kind_name(kind), kind_name(kind_));
  }
}

bool Value::as_bool() const {
  expect(Kind::Bool);
  return integer_ != 0;
}

std::int64_t Value::as_int() const {
  expect(Kind::Int);
  return integer_;
}

double Value::as_float() const {
  if (kind_ == Kind::Int) {
    return static_cast<double>(integer_);
  }
  expect(Kind::Float);
  return real_;
}

const std::string& Value::as_string() const {
  expect(Kind::String);
  return *static_cast<const std::string*>(node_.get());
}

const Value& Value::at(const Value& key) const {
  const Value* found = as<Dict>().find(key);
  if (found == nullptr) {
    fail<MismatchError>("there is no entry {}; the entries are {}", quote(key_text(key)),
                        quote_some(key_texts(as<Dict>())));
  }
  return *found;
}

const Value* Dict::find(const Value& key) const {
  // From the back, because the last of two equal keys in a pickle wins.
  const auto found = std::find_if(entries.rbegin(), entries.rend(),
                                  [&](const Entry& entry) { return same_key(entry.first, key); });
  return found == entries.rend() ? nullptr : &found->second;
}

void Dict::set(Value key, Value value) {
  if (const Value* found = find(key)) {
    *const_cast<Value*>(found) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

}  // namespace waypost
