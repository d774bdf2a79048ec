// The extension `waypost._core`. It only translates; the build generates its types, `_core.pyi`.
#include <nanobind/stl/array.h>
#include <unistd.h>

#include <array>
#include <exception>

#include "common.hpp"
#include "io/memory.hpp"
#include "io/memory_claim.hpp"
#include "io/parallel_copy.hpp"
#include "value/dtype_table.hpp"

namespace waypost::bindings {
namespace {

int lend_buffer(PyObject* self, Py_buffer* view, int flags) {
  const std::span<std::byte> bytes = nb::inst_ptr<Memory>(self)->bytes;
  return PyBuffer_FillInfo(view, self, bytes.data(), static_cast<Py_ssize_t>(bytes.size()), 0,
                           flags);
}

void bind_memory(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(lend_buffer)}, {0, nullptr}}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(slots.data()))
      .def_static("allocate",
                  [](std::uint64_t size_bytes) {
                    const auto buffer = std::make_shared<Buffer>(size_bytes);
                    return Memory{buffer, buffer->bytes()};
                  })
      .def("share", [](const Memory& memory) { return memory; })
      .def_prop_ro("address",
                   [](const Memory& memory) {
                     return reinterpret_cast<std::uintptr_t>(memory.bytes.data());
                   })
      .def_prop_ro("size", [](const Memory& memory) { return memory.bytes.size(); })
      .def_prop_ro("is_last_reference",
                   [](const Memory& memory) { return memory.owner.use_count() == 1; });
  nb::class_<MemoryClaim>(module, "MemoryClaim").def("release", [](MemoryClaim& claim) {
    claim.locks.clear();
  });
  module.def(
      "claim_memory",
      [](std::uint64_t size_bytes, std::optional<std::uint64_t> limit_bytes) {
        const auto claim = claim_memory(size_bytes, limit_bytes);
        return claim ? std::optional(claim) : std::nullopt;
      },
      "size_bytes"_a, "limit_bytes"_a.none());
  module.def(
      "copy_memory",
      [](const std::vector<std::array<std::uintptr_t, 3>>& rows) {
        std::vector<Copy> copies;
        copies.reserve(rows.size());
        for (const auto& [into, from, size_bytes] : rows) {
          copies.push_back({{to_pointer(into), size_bytes}, to_pointer(from)});
        }
        parallel_copy(copies);
      },
      WithoutGil());
}

bool holds_gil() {
#if PY_VERSION_HEX >= 0x030C0000
  // The stable ABI has no direct test. This returns null if the thread has no attached state.
  return PyThreadState_GetDict() != nullptr;
#else
  // Before 3.12, the attached state is that of whichever thread holds the GIL.
  const PyThreadState* own = PyGILState_GetThisThreadState();
  return own != nullptr && own == _PyThreadState_UncheckedGet();
#endif
}

}  // namespace

Unlocked::Unlocked(Warnings warnings)
    : state_(PyEval_SaveThread()), interrupts_([this, warnings] {
        // Python code that the core called back has called it again, keeping the GIL.
        if (holds_gil()) {
          return;
        }
        relock();
        std::exception_ptr raised;
        try {
          if (PyErr_CheckSignals() != 0) {
            throw nb::python_error();
          }
          if (warnings == Warnings::Meanwhile) {
            nb::module_::import_("waypost._errors").attr("relay_warnings")();
          }
        } catch (const nb::python_error&) {
          raised = std::current_exception();
        }
        PyEval_SaveThread();
        if (raised) {
          std::rethrow_exception(raised);
        }
      }) {}

Unlocked::~Unlocked() { relock(); }

void Unlocked::relock() const {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Python is exiting, and ends a daemon thread by unwinding it, which here would abort.
    while (true) {
      ::pause();
    }
  }
}

void drop_without_gil(std::shared_ptr<void> owner) {
  std::optional<Unlocked> unlocked;
  if (holds_gil()) {
    unlocked.emplace();
  }
  const InterruptScope uninterrupted([] {});  // A destructor cannot throw.
  owner.reset();
}

}  // namespace waypost::bindings

NB_MODULE(_core, module) {
  using namespace waypost::bindings;
  nb::set_leak_warnings(false);  // Daemon threads and tracebacks hold objects to the end.
  nb::list names;
  for (const waypost::DTypeInfo& info : waypost::dtype_table()) {
    names.append(to_text(info.name));
  }
  module.attr("DTYPE_NAMES") = names;
  bind_memory(module);
  bind_messages(module);
  bind_saving(module);
  bind_loading(module);
  bind_runs(module);
  bind_ranks(module);
  bind_catalogs(module);
  bind_stores(module);
  bind_mirror(module);
  bind_trainers(module);
}
