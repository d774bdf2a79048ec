#include "store/store.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <thread>
#include <unordered_map>

#include "io/process.hpp"
#include "io/threads.hpp"
#include "store/payload.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost::shm {
namespace {

constexpr std::uint64_t kMostInlineBytes = 4096;

// All handles share one mutex, so that a fork can take it. It is not held while tensors are copied.
std::mutex& handles_mutex() {
  static auto* const mutex = [] {
    // Descriptors are opened under this mutex, so a fork must take it before the descriptors'
    // mutex. Fork handlers run last first, so opening a descriptor here registers that handler
    // before ours.
    const Descriptor first("/", O_PATH);
    pthread_atfork([] { handles_mutex().lock(); }, [] { handles_mutex().unlock(); },
                   [] { handles_mutex().unlock(); });
    return new std::mutex;
  }();
  return *mutex;
}

void check_key(const std::string& key) {
  if (key == kSeriesKey) {
    fail<UsageError>("the key {} is reserved for state dicts; choose another", quote(key));
  }
}

Item number_item(const Value& number, std::string_view what) {
  if (number.kind() != Kind::Int && number.kind() != Kind::Float) {
    fail<UsageError>("{} must be a 64-bit integer or a float, not {}", what,
                     kind_name(number.kind()));
  }
  return Payload(number).to_inline_item(nullptr);
}

bool has_parts(const Table::Row& row, Store::Parts parts) {
  return (parts != Store::Parts::Points && row.item) ||
         (parts != Store::Parts::Values && !row.points.empty());
}

std::vector<std::string> keys_with(const Table& table, Store::Parts parts) {
  std::vector<std::string> keys;
  for (const auto* entry : table.rows()) {
    if (has_parts(entry->second, parts)) {
      keys.push_back(entry->first);
    }
  }
  return keys;
}

}  // namespace

std::shared_ptr<Store> Store::create(const std::optional<std::string>& name) {
  const std::string chosen = name ? *name : random_id();
  return std::make_shared<Store>(chosen, Home::create(chosen, [](const Home& home) {
                                   Control::create(home);
                                   const Control control(home);
                                   Log(home, control).start();
                                 }));
}

std::shared_ptr<Store> Store::join(const std::string& name) {
  auto store = std::make_shared<Store>(name, Home::join(name));
  store->blocks_.sweep(store->log_, false);
  return store;
}

Store::Store(std::string name, Home home)
    : name_(std::move(name)),
      home_(std::move(home)),
      control_(home_),
      log_(home_, control_),
      blocks_(home_, control_) {}

std::unique_lock<std::mutex> Store::lock() const {
  std::unique_lock held(handles_mutex());
  if (closed_) {
    fail<UsageError>("this handle to the store {} is closed; open another", quote(name_));
  }
  return held;
}

template <class Work>
auto Store::making_room(const Work& work) {
  try {
    return work();
  } catch (const IoError& error) {
    const auto held = lock();  // A handle that was closed meanwhile says so.
    if (error.code() != ENOSPC) {
      throw;
    }
    blocks_.sweep(log_, true);
  }
  return work();
}

Draft Store::draft(const std::string& key, std::uint64_t size_bytes) {
  std::unique_lock held = lock();
  std::optional<Draft> draft = blocks_.reuse(key, size_bytes);
  if (!draft) {
    blocks_.sweep_now_and_then(log_);
    held.unlock();
    draft = making_room([&] { return blocks_.create(size_bytes); });
    held = lock();
  }
  blocks_.attach(*draft);
  return std::move(*draft);
}

Effects Store::commit(const Commands& commands, bool erasing) {
  Effects effects = making_room([&] {
    const auto held = lock();
    return log_.commit(commands, erasing);
  });
  if (!effects.retired.empty()) {
    blocks_.retire(effects);
    const std::lock_guard held(handles_mutex());
    blocks_.trim();
  }
  return effects;
}

void Store::write(std::span<const Field> fields, Feeder* feeder, bool clearing) {
  Commands commands;
  if (clearing) {
    commands.clear();
  }
  write_after(std::move(commands), fields, feeder);
}

bool Store::replace(const Field& field, std::uint64_t version, Feeder* feeder) {
  Commands commands;
  commands.require(field.key, version);
  return write_after(std::move(commands), {&field, 1}, feeder);
}

bool Store::write_after(Commands commands, std::span<const Field> fields, Feeder* feeder) {
  std::vector<Claim> claims;
  const auto free_blocks = [&] {
    if (!claims.empty()) {
      claims.clear();
      const auto held = lock();
      blocks_.sweep(log_, false);
    }
  };
  try {
    for (const Field& field : fields) {
      check_key(field.key);
      std::string points;
      for (const auto& [time, value] : field.points) {
        put_item(points, number_item(time, "the time of a point"));
        put_item(points, Payload(value).to_inline_item(feeder));
      }
      Payload payload(field.value.value_or(Value()));
      Item item;
      if (payload.size_bytes() <= kMostInlineBytes) {
        item = std::move(payload).to_inline_item(feeder);
      } else {
        Draft block = draft(field.key, payload.size_bytes());
        claims.push_back(std::move(block.claim));
        item = std::move(payload).to_block_item(block.id, block.mapping->bytes(), feeder);
      }
      commands.put(field.key, field.value ? &item : nullptr, points, field.version);
    }
    if (commit(commands).refusal == Effects::Refusal::Stale) {
      free_blocks();
      return false;
    }
  } catch (...) {
    free_blocks();
    throw;
  }
  for (const Field& field : fields) {
    control_.bell(field.key).ring();
  }
  return true;
}

Value Store::increment(const std::string& key, const Value& delta) {
  check_key(key);
  Commands commands;
  commands.add(key, number_item(delta, "delta"));
  const Effects effects = commit(commands);
  if (effects.refusal == Effects::Refusal::NotNumber) {
    fail<MismatchError>("cannot increment {}: it holds no 64-bit integer or float; set it to one",
                        quote(key));
  }
  if (effects.refusal == Effects::Refusal::Overflow) {
    fail<LimitError>("cannot increment {}: the sum passes 64 bits; count in floats", quote(key));
  }
  control_.bell(key).ring();
  return unpack(effects.sum);
}

bool Store::erase(const std::string& key) {
  Commands commands;
  commands.erase(key);
  return commit(commands, true).refusal == Effects::Refusal::None;
}

std::vector<Store::Field> Store::read(const std::vector<std::string>* keys, Parts parts) {
  std::vector<std::pair<std::string, Table::Row>> rows;
  // Kept across tries, so that each try has less to do and a busy writer cannot starve this.
  std::unordered_map<std::uint64_t, std::shared_ptr<Mapping>> pins;
  std::unique_lock held = lock();
  for (std::optional<Position> failed_at;; failed_at = log_.position()) {
    const Table& table = log_.current();
    if (failed_at == log_.position()) {
      fail<DamagedError>(
          "files were deleted from the store at {}; close all its handles, and create it anew",
          quote_path(home_.path()));
    }
    rows.clear();
    std::unordered_map<std::uint64_t, std::shared_ptr<Mapping>> needed;
    for (const std::string& key : keys != nullptr ? *keys : keys_with(table, parts)) {
      const Table::Row* row = table.find(key);
      if (row == nullptr || !has_parts(*row, parts)) {
        continue;
      }
      rows.emplace_back(key, Table::Row{parts == Parts::Points ? std::nullopt : row->item,
                                        parts == Parts::Values ? "" : row->points, row->version});
      if (const auto& item = rows.back().second.item; item && item->block != 0) {
        const auto& known = pins[item->block];
        needed[item->block] = known ? known : blocks_.pin(item->block);
      }
    }
    pins = std::move(needed);
    if (std::ranges::all_of(pins, [](const auto& pin) { return pin.second != nullptr; })) {
      break;
    }
  }
  held.unlock();

  std::vector<Field> fields;
  for (auto& [key, row] : rows) {
    Field& field = fields.emplace_back(Field{std::move(key), {}, {}, row.version});
    if (row.item) {
      field.value = unpack(*row.item, pins[row.item->block]);
    }
    for (Cursor from(row.points, "a series"); from.remaining() > 0;) {
      Value time = unpack(take_item(from));
      field.points.emplace_back(std::move(time), unpack(take_item(from)));
    }
  }
  return fields;
}

std::optional<Value> Store::view(const std::string& key) {
  {
    const auto held = lock();
    const Table::Row* row = log_.current().find(key);
    if (row == nullptr || !row->item) {
      return std::nullopt;
    }
    if (row->item->is_scalar()) {
      return unpack(*row->item);
    }
  }
  std::vector<Field> fields = read_one(key, Parts::Values);
  return fields.empty() ? std::nullopt : std::move(fields.front().value);
}

bool Store::contains(const std::string& key) {
  const auto held = lock();
  const Table::Row* row = log_.current().find(key);
  return row != nullptr && row->item;
}

std::vector<std::string> Store::keys(Parts parts) {
  const auto held = lock();
  return keys_with(log_.current(), parts);
}

std::uint64_t Store::version(const std::string& key) {
  const auto held = lock();
  const Table::Row* row = log_.current().find(key);
  return row == nullptr ? 0 : row->version;
}

std::uint64_t Store::wait(const std::string& key, std::uint64_t newer_than,
                          std::optional<Seconds> timeout) {
  // A writer can die between its commit and its ring, and a signal can go to another thread.
  constexpr Seconds kLongestSleep{1};
  const auto start = std::chrono::steady_clock::now();
  Bell& bell = control_.bell(key);
  while (true) {
    const std::uint32_t heard = bell.listen();
    const std::uint64_t now = version(key);
    if (now > newer_than) {
      return now;
    }
    const Seconds waited = std::chrono::steady_clock::now() - start;
    const Seconds left = timeout ? *timeout - waited : kLongestSleep;
    if (left <= Seconds::zero()) {
      fail<TimeoutError>("{} is still at version {} after {} s; is its writer running?", quote(key),
                         now, timeout->count());
    }
    if (!bell.sleep(heard, std::min(left, kLongestSleep))) {
      bell.sleep(heard, std::min<Seconds>(left, kPollInterval));  // Until a poll is due.
    }
    poll_interrupt();
  }
}

void Store::close() {
  const std::lock_guard held(handles_mutex());
  if (!std::exchange(closed_, true)) {
    control_.ring_all();
    log_.forget();
    blocks_.forget();
    home_.leave();
  }
}

}  // namespace waypost::shm
