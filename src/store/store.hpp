// A Store is the handle behind the SharedStore of both languages; waypost/store.hpp has the rules.
// A key has two parts, either of which may be absent: a value, and a series of (time, value)
// points.
#pragma once

#include <mutex>

#include "io/plan.hpp"
#include "store/blocks.hpp"

namespace waypost::shm {

// Under this key a state dict holds the series.
inline constexpr std::string_view kSeriesKey = "__series__";

// A Store may be used from any thread, and in a forked child.
class Store {
 public:
  // What a write gives, or a read finds, for one key. Tensors that were read are views.
  struct Field {
    std::string key;
    std::optional<Value> value{};
    std::vector<std::pair<Value, Value>> points{};
    std::uint64_t version = 0;  // For a write, the least that the new version may be.
  };
  enum class Parts : std::uint8_t { Values, Points, Both };

  static std::shared_ptr<Store> create(const std::optional<std::string>& name);
  static std::shared_ptr<Store> join(const std::string& name);
  Store(std::string name, Home home);

  const std::string& name() const { return name_; }
  const Path& folder() const { return home_.path(); }

  // Writes all the fields atomically. `feeder` may be null if every tensor is in host memory.
  void write(std::span<const Field> fields, Feeder* feeder, bool clearing = false);
  // Writes the field only if its key still has `version`, and returns whether it did.
  bool replace(const Field& field, std::uint64_t version, Feeder* feeder);
  Value increment(const std::string& key, const Value& delta);
  bool erase(const std::string& key);

  // These read the keys that have such parts, all at one moment. Null `keys` means all keys.
  std::vector<Field> read(const std::vector<std::string>* keys, Parts parts);
  std::vector<Field> read_one(const std::string& key, Parts parts) {
    const std::vector<std::string> keys{key};
    return read(&keys, parts);
  }
  // For a scalar, this is quicker than `read`.
  std::optional<Value> view(const std::string& key);
  bool contains(const std::string& key);
  std::vector<std::string> keys(Parts parts);
  std::uint64_t version(const std::string& key);
  std::uint64_t wait(const std::string& key, std::uint64_t newer_than,
                     std::optional<Seconds> timeout);

  void close();

 private:
  // Takes the mutex that guards `log_` and `blocks_`. Throws UsageError if the handle is closed.
  std::unique_lock<std::mutex> lock() const;
  template <class Work>
  auto making_room(const Work& work);
  Draft draft(const std::string& key, std::uint64_t size_bytes);
  // Commits the fields after `commands`. Returns false if those refuse the write.
  bool write_after(Commands commands, std::span<const Field> fields, Feeder* feeder);
  Effects commit(const Commands& commands, bool erasing = false);

  const std::string name_;
  Home home_;
  const Control control_;
  Log log_;
  Blocks blocks_;
  bool closed_ = false;
};

}  // namespace waypost::shm
