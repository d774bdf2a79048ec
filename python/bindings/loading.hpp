// A file on its way to Python.
#pragma once

#include <exception>

#include "common.hpp"
#include "format/pickle/slots.hpp"
#include "format/reader.hpp"

namespace waypost {
class Average;
}

namespace waypost::bindings {

class Loader {
 public:
  // `owner` keeps the reader's bytes alive, if they are Python's.
  explicit Loader(Reader reader, nb::object owner = {})
      : owner_(std::move(owner)), reader_(std::make_shared<Reader>(std::move(reader))) {}
  // Gives the mean in place of what its newest input holds.
  explicit Loader(std::shared_ptr<Average> average);

  Reader& reader() { return *reader_; }

  // Vets the file unless `allowed` is None. Returns the pickle, what to allocate, and the slots;
  // `_codec/decode.py` describes them.
  nb::tuple plan(const std::optional<AllowedNames>& allowed, bool opaque);
  // For each storage of the plan, a private mapping of its bytes, or None if it needs reading.
  nb::list map() const;
  // An address for each storage of the plan, or 0 to check it only.
  void read_into(const std::vector<std::uintptr_t>& addresses);

  // Throws the damage that `read_into` found, if any, as the core threw it.
  void rethrow_damage() const;

 private:
  nb::object owner_;
  std::shared_ptr<Average> average_;
  std::shared_ptr<Reader> reader_;
  std::vector<const Storage*> storages_;
  std::exception_ptr damage_;
};

}  // namespace waypost::bindings
