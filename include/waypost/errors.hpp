// What Waypost throws, and where its warnings go.
#pragma once

#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>

namespace waypost {

using Path = std::filesystem::path;

// The base of everything that Waypost throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Stored bytes are not what was written, or are no checkpoint at all.
class DamagedError : public Error {
 public:
  using Error::Error;
};

// Loading would run code that the caller has not allowed.
class UnsafeError : public Error {
 public:
  using Error::Error;
};

// A file or value is nested deeper, or is larger, than the stated limits.
class LimitError : public Error {
 public:
  using Error::Error;
};

// A sound checkpoint does not fit the objects that should receive it.
class MismatchError : public Error {
 public:
  using Error::Error;
};

// Another process holds what was asked for.
class BusyError : public Error {
 public:
  using Error::Error;
};

// An argument is wrong, or the call is not valid now. Nothing was changed.
class UsageError : public Error {
 public:
  using Error::Error;
};

// A wait ended early. The work goes on.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

// The operating system refused. `code` is an errno value.
class IoError : public Error {
 public:
  // `action` says what failed, as in "could not sync". A `remedy` replaces the usual one.
  IoError(int code, Path path, std::string action, std::string remedy = {});

  int code() const { return code_; }
  const Path& path() const { return path_; }
  const std::string& action() const { return action_; }
  const std::string& remedy() const { return remedy_; }
  // The action, the cause and any remedy, without the path.
  std::string reason() const;

 private:
  int code_;
  Path path_;
  std::string action_;
  std::string remedy_;
};

// Replaces the default of printing warnings to standard error; an empty function restores it.
// The handler may be called from any thread, and must not throw or call Waypost.
void set_warning_handler(std::function<void(const std::string&)> handler);

}  // namespace waypost
