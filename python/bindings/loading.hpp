// A Loader hands a checkpoint to Python, which calls `plan`, allocates, and calls `read_into`.
#pragma once

#include <array>
#include <exception>

#include "common.hpp"
#include "format/blob_parts.hpp"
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
  TupleOf<nb::bytes, ListOf<nb::any>, ListOf<nb::any>> plan(
      const std::optional<AllowedNames>& allowed, bool opaque);
  // Returns a private mapping for each storage of the plan, or None for one that must be read.
  ListOf<std::optional<Memory>> map() const;
  // Returns the dotted path of each slot of the plan.
  ListOf<nb::str> paths() const;
  // Returns the size of each storage of the plan.
  std::vector<std::uint64_t> sizes() const;

  // Takes an address for each storage of the plan, or 0 for one that is only checked. Those whose
  // numbers are in `later` are left for `read_parts`. `is_shared` is as for ReadSharing.
  void read_into(const std::vector<std::uintptr_t>& addresses,
                 const std::vector<std::size_t>& later, std::optional<bool> is_shared);
  // An average can only be read whole.
  bool reads_parts() const { return !average_; }
  // A row is the number of a storage, where the part starts in it, an address, and a size.
  void read_parts(const std::vector<std::array<std::uint64_t, 4>>& rows,
                  std::optional<bool> is_shared);

  // Throws the damage that a read found, if any, as the core threw it.
  void rethrow_damage() const;

 private:
  void noting_damage(std::optional<bool> is_shared, const std::function<void()>& read);

  nb::object owner_;
  std::shared_ptr<Average> average_;
  std::shared_ptr<Reader> reader_;
  std::vector<const Tensor*> slots_;
  std::vector<const Storage*> storages_;
  std::shared_ptr<BlobPartReader> progress_;
  std::exception_ptr damage_;
};

}  // namespace waypost::bindings
