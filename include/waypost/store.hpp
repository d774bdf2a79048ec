// Values that the processes of one machine share through memory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "waypost/pending.hpp"
#include "waypost/value.hpp"

namespace waypost {

// Copies share one handle. It is safe from any thread and in a forked child, and a process that
// is killed or stopped blocks no other. The memory is freed when the last handle closes.
// A write that throws changes nothing; a full /dev/shm is an IoError.
class SharedStore {
 public:
  // Creates a store under a unique name.
  SharedStore();
  // Creates a named one. Throws BusyError if it exists.
  explicit SharedStore(const std::string& name);
  // Joins one. Throws IoError with ENOENT if this user has none of that name.
  static SharedStore open(const std::string& name);

  const std::string& name() const;

  // Values are copied in and copied out.
  void set(const std::string& key, const Value& value);
  std::optional<Value> get(const std::string& key) const;
  bool contains(const std::string& key) const;
  // Removes the key's value and series. False if it had neither.
  bool erase(const std::string& key);
  std::vector<std::string> keys() const;

  // One atomic write, and one consistent read that leaves out absent keys.
  void update(const Dict& values);
  Dict get_many(const std::vector<std::string>& keys) const;

  // Atomic, and returns the sum. An absent key counts as 0.
  Value increment(const std::string& key, const Value& delta = 1);

  // A series is (t, value) pairs in the order of appending. `t` is an Int or a Float.
  void append(const std::string& key, const Value& value, const Value& t);
  std::vector<std::pair<Value, Value>> series(const std::string& key) const;
  std::vector<std::string> series_keys() const;

  // 0 while the key is absent. Each write gives a version above all that the key has had.
  std::uint64_t version(const std::string& key) const;
  // Sleeps until the version is above `newer_than`, and returns it. Throws TimeoutError.
  std::uint64_t wait(const std::string& key, std::uint64_t newer_than,
                     std::optional<Seconds> timeout = {}) const;

  // Copies the value's tensors into those at the same keys of `into`, which must be contiguous.
  // False if the key is absent, or this handle has pulled this version into them.
  // Throws MismatchError before it changes anything.
  bool pull(const std::string& key, const Value& into);
  // The value with no tensor copied. It never changes, and writing to it affects nobody else.
  std::optional<Value> view(const std::string& key) const;

  // Everything at one instant, series and versions included. Its tensors are views.
  Value state_dict() const;
  // Replaces everything in one write.
  void load_state_dict(const Value& state);

  // Views stay valid. Other calls then throw UsageError.
  void close();

 private:
  struct Handle;
  explicit SharedStore(std::shared_ptr<Handle> handle) : handle_(std::move(handle)) {}

  std::shared_ptr<Handle> handle_;
};

}  // namespace waypost
