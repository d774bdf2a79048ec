// Writes a Value as a pickle of protocol 2, in the forms that torch's restricted loader and
// LibTorch both read.
#pragma once

#include <memory_resource>
#include <string>
#include <string_view>
#include <unordered_map>

#include "format/pickle/opcodes.hpp"
#include "waypost/value.hpp"

namespace waypost {

class PickleWriter {
 public:
  virtual ~PickleWriter() = default;

  // Call once. Throws LimitError on deep nesting.
  std::string write(const Value& root) &&;

 protected:
  // Leaves the tensor on the pickle's stack.
  virtual void tensor(const Tensor& tensor) = 0;
  // These leave the node on the stack and call `remember` for it.
  virtual void object(const Value& node);
  virtual void global(const Value& node);
  virtual void bytes(std::string_view data);
  virtual void key(const Value& node) { value(node); }

  void value(const Value& node);
  void op(Op code) { out_ += static_cast<char>(code); }
  void boolean(bool flag) { op(flag ? Op::NewTrue : Op::NewFalse); }
  void integer(std::int64_t number);
  void counted(Op code, std::string_view data);
  void text(std::string_view utf8) { counted(Op::BinUnicode, utf8); }
  // Like `text`, but repeats are written as references.
  void word(const std::string& utf8);
  void name(std::string_view module, std::string_view qualified_name);
  // Records the top of the stack as `node`. In a cycle, writing the node's parts has already
  // recorded the node. That earlier object then replaces the top, and the result is false.
  bool remember(const Value& node);

 private:
  void items(const std::vector<Value>& values);
  void entries(const std::vector<Dict::Entry>& pairs);
  void tuple(const Value& node);
  void dict(const Value& node);
  void memo(Op short_form, Op long_form, std::uint32_t index);
  template <class Write>
  void shared_text(const Write& write_first);

  std::string out_;
  std::pmr::monotonic_buffer_resource arena_;  // Saves an allocation for each node.
  std::pmr::unordered_map<const void*, std::uint32_t> nodes_{&arena_};
  std::string key_;  // What `shared_text` looks up. It is kept for its memory.
  std::unordered_map<std::string, std::uint32_t> texts_;
  std::uint32_t memo_size_ = 0;
  std::size_t depth_ = 0;
};

// Pickles a value that holds no tensor.
std::string plain_pickle(const Value& value);

}  // namespace waypost
