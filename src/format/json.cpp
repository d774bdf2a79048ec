#include "format/json.hpp"

#include <nlohmann/json.hpp>

#include "value/limits.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using Json = nlohmann::json;

// The library's own tree either sorts keys or takes quadratic time over them.
class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(std::string_view what) : what_(what) {}

  Value root;

  bool null() override { return add({}); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(number_integer_t number) override { return add(number); }
  bool number_unsigned(number_unsigned_t number) override { return add(number); }
  bool number_float(number_float_t number, const string_t& /*text*/) override {
    return add(number);
  }
  bool string(string_t& text) override { return add(text); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Dict{}); }
  bool start_array(std::size_t /*size*/) override { return open(List{}); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool key(string_t& text) override {
    open_.back().as<Dict>().entries.emplace_back(text, Value());
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    fail<DamagedError>("{} is not valid JSON at byte {}", what_, position);
  }

 private:
  bool add(Value value) {
    if (open_.empty()) {
      root = std::move(value);
    } else if (auto* list = open_.back().get_if<List>()) {
      list->items.push_back(std::move(value));
    } else {
      open_.back().as<Dict>().entries.back().second = std::move(value);
    }
    return true;
  }

  bool open(const Value& container) {
    if (open_.size() >= kMaxNesting) {
      fail<LimitError>("{} is nested more than {} deep", what_, kMaxNesting);
    }
    add(container);
    open_.push_back(container);
    return true;
  }

  std::string_view what_;
  std::vector<Value> open_;
};

}  // namespace

Value parse_json(std::string_view text, std::string_view what) {
  // The library would take a NUL for the end of the text.
  if (const std::size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail<DamagedError>("{} is not valid JSON at byte {}", what, nul);
  }
  Builder builder(what);
  Json::sax_parse(text, &builder);
  return std::move(builder.root);
}

std::string json_string(std::string_view text) {
  try {
    return Json(text).dump();
  } catch (const Json::exception&) {
    fail<UsageError>("{} is not Unicode, and so cannot be written as JSON", quote(text));
  }
}

}  // namespace waypost
