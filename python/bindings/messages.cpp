// Errors become Python's exceptions. Warnings wait in a queue, since core threads never call
// Python.
#include <mutex>
#include <utility>

#include "common.hpp"
#include "io/process.hpp"
#include "waypost/errors.hpp"

namespace waypost::bindings {
namespace {

struct WarningQueue {
  std::mutex mutex;
  std::vector<std::string> messages;
};

void set_error(const char* type, const Error& error) {
  const nb::object errors = nb::module_::import_("waypost._errors");
  PyErr_SetObject(errors.attr(type).ptr(), to_text(error.what()).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const IoError& error) {
    const nb::object path = file_name_text(error.path());
    PyErr_SetObject(PyExc_OSError,
                    nb::make_tuple(error.code(), to_text(error.reason()), path).ptr());
  } catch (const TimeoutError& error) {
    PyErr_SetObject(PyExc_TimeoutError, to_text(error.what()).ptr());
  } catch (const DamagedError& error) {
    set_error("DamagedError", error);
  } catch (const UnsafeError& error) {
    set_error("UnsafeError", error);
  } catch (const LimitError& error) {
    set_error("LimitError", error);
  } catch (const MismatchError& error) {
    set_error("MismatchError", error);
  } catch (const BusyError& error) {
    set_error("BusyError", error);
  } catch (const UsageError& error) {
    set_error("UsageError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

ListOf<nb::str> take_warnings() {
  std::unique_lock lock(per_process<WarningQueue>().mutex);
  const std::vector<std::string> messages = std::exchange(per_process<WarningQueue>().messages, {});
  lock.unlock();
  nb::list texts;
  for (const std::string& message : messages) {
    texts.append(to_text(message));
  }
  return texts;
}

}  // namespace

nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

void bind_messages(nb::module_& module) {
  nb::register_exception_translator(translate);
  set_warning_handler([](const std::string& message) {
    const std::lock_guard lock(per_process<WarningQueue>().mutex);
    per_process<WarningQueue>().messages.push_back(message);
  });
  module.def("take_warnings", take_warnings);
}

}  // namespace waypost::bindings
