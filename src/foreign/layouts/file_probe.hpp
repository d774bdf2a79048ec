// A look at the structure of one checkpoint file, and at the single numbers in it.
#pragma once

#include "foreign/layouts/scan.hpp"
#include "foreign/layouts/survey.hpp"
#include "format/reader.hpp"

namespace waypost::layouts {

// None unless `dict` is a Dict with that key.
Value entry_of(const Value& dict, const char* key);

// Counts a file, if it is there, into the names, size and time of a checkpoint.
void add_file(Found& found, const Folder& folder, const std::string& name);

// Makes the error the problem of a checkpoint, unless that has a fault already.
void blame_on(Found& found, const Error& error);

// A file that cannot be opened has a problem, and holds nothing.
class FileProbe {
 public:
  FileProbe(const Folder& folder, const CheckpointFile& file);

  // The file as a checkpoint, with no step or metrics yet.
  const Found& found() const { return found_; }
  // Passes its problem on to a checkpoint of several files, unless that has one.
  void blame(Found& whole) const;

  // A top-level entry, or None.
  Value entry(const char* key) const;
  // Of a Python or NumPy number, or a tensor with one element. Finds damage to that tensor.
  std::optional<double> number(const Value& value);
  // A top-level entry that is a whole number.
  std::optional<std::int64_t> step(const char* key) { return whole_number(entry(key)); }
  std::optional<std::int64_t> whole_number(const Value& stored);
  // The numbers at the top level, and under "metrics".
  Metrics numbers();

 private:
  std::optional<double> element(const Tensor& tensor);
  template <class Work>
  void attempt(const Work& work);

  Found found_;
  std::optional<Reader> reader_;
};

}  // namespace waypost::layouts
