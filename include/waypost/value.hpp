// The contents of a checkpoint: scalars, containers, tensors and inert objects.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "waypost/dtype.hpp"
#include "waypost/errors.hpp"

namespace waypost {

enum class Kind : std::uint8_t {
  None,
  Bool,
  Int,
  Float,
  BigInt,
  String,
  Bytes,
  List,
  Tuple,
  Dict,
  Tensor,
  Global,
  Object,
};

// A reference, as a Python variable is: copies share one node, and `const` does not reach it.
// Reading from several threads is safe. An accessor throws MismatchError on another kind.
class Value {
 public:
  Value() = default;
  template <std::same_as<bool> T>
  Value(T flag) : kind_(Kind::Bool), integer_(flag ? 1 : 0) {}
  template <std::integral T>
  requires(!std::same_as<T, bool>) Value(T number)
      : kind_(Kind::Int), integer_(static_cast<std::int64_t>(number)) {
    if (std::unsigned_integral<T> && integer_ < 0) {
      widen_unsigned();
    }
  }
  Value(double number) : kind_(Kind::Float), real_(number) {}
  Value(std::string text);
  Value(const char* text) : Value(std::string(text)) {}
  // Any of the node types below.
  template <class T>
  requires std::same_as<decltype(T::kKind), const Kind> Value(T node)
      : kind_(T::kKind), node_(std::make_shared<T>(std::move(node))) {}

  Value(const Value&) = default;
  Value(Value&& other) noexcept
      : kind_(std::exchange(other.kind_, Kind::None)),
        integer_(other.integer_),
        real_(other.real_),
        node_(std::move(other.node_)) {}
  Value& operator=(Value other) noexcept;
  ~Value() {
    if (node_) {
      release();
    }
  }

  Kind kind() const { return kind_; }
  bool is_none() const { return kind_ == Kind::None; }
  // The same for two references to one node. Null for None, Bool, Int and Float.
  const void* identity() const { return node_.get(); }

  bool as_bool() const;
  std::int64_t as_int() const;
  double as_float() const;  // Accepts an Int too.
  const std::string& as_string() const;

  template <class T>
  T* get_if() const {
    return kind_ == T::kKind ? static_cast<T*>(node_.get()) : nullptr;
  }
  template <class T>
  T& as() const {
    expect(T::kKind);
    return *static_cast<T*>(node_.get());
  }

  // An entry of a Dict.
  const Value& at(const Value& key) const;

 private:
  friend class CycleGuard;

  void expect(Kind kind) const;
  void widen_unsigned();
  void release() noexcept;

  Kind kind_ = Kind::None;
  std::int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<void> node_;
};

// An integer outside 64 bits, in little-endian two's complement.
struct BigInt {
  static constexpr Kind kKind = Kind::BigInt;
  std::string bytes;
};

struct Bytes {
  static constexpr Kind kKind = Kind::Bytes;
  std::string data;
};

struct List {
  static constexpr Kind kKind = Kind::List;
  std::vector<Value> items;
};

struct Tuple {
  static constexpr Kind kKind = Kind::Tuple;
  std::vector<Value> items;
};

// Entries in insertion order. Look-ups are linear.
struct Dict {
  static constexpr Kind kKind = Kind::Dict;
  using Entry = std::pair<Value, Value>;

  Dict() = default;
  Dict(std::initializer_list<Entry> initial) : entries(initial) {}

  // Null if absent. Scalars and strings match by value, other keys by identity.
  const Value* find(const Value& key) const;
  void set(Value key, Value value);

  std::vector<Entry> entries;
  bool ordered = false;  // An OrderedDict in Python.
  Value attributes;      // An OrderedDict's attributes, such as a state dict's `_metadata`.
};

// Memory that tensors are views of.
struct Storage {
  std::byte* data = nullptr;  // Null while the bytes are in a file or on a device.
  std::uint64_t size_bytes = 0;
  std::string device = "cpu";  // Where Python puts it on loading.
  std::shared_ptr<void> owner;
};

struct Tensor {
  static constexpr Kind kKind = Kind::Tensor;
  using Shape = std::vector<std::int64_t>;
  // What Python makes of it.
  enum class Role : std::uint8_t { Plain, Parameter, NumPy, Storage };

  // A row-major tensor that owns its memory, set to zero.
  static Tensor zeros(DType dtype, Shape shape);
  // A row-major view of the caller's memory, which `owner` or the caller keeps alive.
  static Tensor view(void* data, DType dtype, Shape shape, std::shared_ptr<void> owner = {});

  std::uint64_t element_count() const;
  std::uint64_t size_bytes() const { return element_count() * item_size(dtype); }
  bool is_contiguous() const;
  // The first element.
  std::byte* data() const;
  // A row-major copy that owns its memory.
  Tensor clone() const;

  // The elements of a contiguous tensor whose items are as wide as T.
  template <class T>
  std::span<T> elements() const {
    expect_elements(sizeof(T));
    return {reinterpret_cast<T*>(data()), element_count()};
  }

  DType dtype = DType::Float32;
  Shape shape;
  Shape strides;            // In elements, and never negative.
  std::int64_t offset = 0;  // In elements.
  std::shared_ptr<Storage> storage;
  Role role = Role::Plain;
  bool requires_grad = false;
  bool conjugated = false;  // The values are the conjugates of the stored ones.
  bool negated = false;     // The values are the negatives of the stored ones.
  Value quantization;       // torch's (scheme, scale, zero point[, axis]), or None.
  Value subclass;           // The Global of a tensor subclass or of UntypedStorage, or None.
  Value attributes;         // Python attributes, or None.

 private:
  void expect_elements(std::size_t width) const;
};

// The name of a Python class or function. Nothing is imported.
struct Global {
  static constexpr Kind kKind = Kind::Global;
  std::string module;
  std::string name;

  std::string full_name() const { return module + "." + name; }
};

// The recipe for a Python object. Nothing is run.
struct Object {
  static constexpr Kind kKind = Kind::Object;

  Value type;                          // What is called, usually a Global.
  Value args = Tuple{};                // A Tuple.
  bool via_new = false;                // Made by `type.__new__`, not by calling `type`.
  Value keywords{};                    // A Dict for `__new__`, or None.
  Value state{};                       // For `__setstate__`, or None.
  Value state_setter{};                // Called in place of `__setstate__`, or None.
  std::vector<Value> items{};          // Appended.
  std::vector<Dict::Entry> entries{};  // Assigned by key.
};

}  // namespace waypost
