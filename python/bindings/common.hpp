// What the parts of the extension share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <span>

#include "io/threads.hpp"

namespace waypost::bindings {

namespace nb = nanobind;
using namespace nb::literals;

// The build generates `_core.pyi` from the signatures of the bindings. These aliases tell it what
// a Python object holds, and nothing checks that at run time.
template <class Item>
using ListOf = nb::typed<nb::list, Item>;
template <class Key, class Item>
using DictOf = nb::typed<nb::dict, Key, Item>;
template <class... Items>
using TupleOf = nb::typed<nb::tuple, Items...>;
template <class Signature>
using Callback = nb::typed<nb::callable, Signature>;
using Any = nb::typed<nb::object, nb::any>;

// Releases the GIL, and takes it now and then to let Ctrl-C through.
class Unlocked {
 public:
  // Warnings usually wait for the call to return. One that explains a long wait must not.
  enum class Warnings : std::uint8_t { Afterwards, Meanwhile };

  explicit Unlocked(Warnings warnings = Warnings::Afterwards);
  ~Unlocked();

 private:
  void relock() const;

  PyThreadState* state_;
  InterruptScope interrupts_;
};

using WithoutGil = nb::call_guard<Unlocked>;

template <class Work>
auto without_gil(const Work& work) {
  const Unlocked unlocked;
  return work();
}

// Drops a reference with the GIL released, if this thread holds it. Ctrl-C cannot interrupt that.
void drop_without_gil(std::shared_ptr<void> owner);

// Python destroys an object with the GIL held, on any thread. An object whose destructor can wait,
// join a thread, take a lock or do I/O goes through this function on its way to Python, and is then
// destroyed with the GIL released. It must hold no reference to a Python object.
template <class T>
std::shared_ptr<T> destroyed_without_gil(std::shared_ptr<T> owner) {
  T* const object = owner.get();
  return {object, [owner = std::move(owner)](T*) mutable { drop_without_gil(std::move(owner)); }};
}

template <class T>
std::shared_ptr<T> destroyed_without_gil(T object) {
  return destroyed_without_gil(std::make_shared<T>(std::move(object)));
}

// Memory of the core, lent to Python through the buffer protocol.
struct Memory {
  std::shared_ptr<void> owner;
  std::span<std::byte> bytes;
};

// Bytes that are not UTF-8 become escapes.
nb::str to_text(std::string_view text);

// As `os.fsdecode` gives it.
inline nb::str file_name_text(const std::string& name) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeFSDefaultAndSize(name.data(), static_cast<Py_ssize_t>(name.size())));
}

template <class Keys>
ListOf<nb::str> file_name_texts(const Keys& keys) {
  nb::list texts;
  for (const std::string& key : keys) {
    texts.append(file_name_text(key));
  }
  return texts;
}

inline nb::bytes bytes_from(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// Each is ended by a zero. As bytes, they may hold what a Python name can and UTF-8 cannot.
inline std::vector<std::string> paths_in(const nb::bytes& joined) {
  std::vector<std::string> paths;
  for (std::size_t at = 0; at < joined.size(); at += paths.back().size() + 1) {
    paths.emplace_back(joined.c_str() + at);
  }
  return paths;
}

inline std::byte* to_pointer(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): an address is the cheapest thing torch gives out.
  return reinterpret_cast<std::byte*>(address);
}

inline std::optional<Seconds> to_seconds(std::optional<double> seconds) {
  return seconds ? std::optional(Seconds(*seconds)) : std::nullopt;
}

template <class Result>
void bind_pending(nb::module_& module, const char* name) {
  nb::class_<Pending<Result>>(module, name)
      .def("done", &Pending<Result>::done)
      .def(
          "wait",
          [](const Pending<Result>& pending, std::optional<double> timeout_s) {
            return pending.wait(to_seconds(timeout_s));
          },
          "timeout_s"_a.none(), WithoutGil());
}

void bind_messages(nb::module_& module);
void bind_saving(nb::module_& module);
void bind_loading(nb::module_& module);
void bind_rules(nb::module_& module);
void bind_view(nb::module_& module);
void bind_runs(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_catalogs(nb::module_& module);
void bind_stores(nb::module_& module);
void bind_mirror(nb::module_& module);
void bind_trainers(nb::module_& module);

}  // namespace waypost::bindings
