#include "format/pickle/writer.hpp"

#include <algorithm>
#include <bit>
#include <optional>

#include "format/little_endian.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"
#include "value/utf8.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

constexpr std::size_t kBatch = 1000;  // Bounds the stack of whoever reads it.

void check_size(std::size_t size_bytes) {
  if (size_bytes >= kMaxPickleBytes) {
    throw LimitError(
        "the state holds more than 4 GiB outside tensors; keep bulk data in tensors or arrays");
  }
}

class PlainPickler final : public PickleWriter {
  void tensor(const Tensor& /*tensor*/) override {
    throw UsageError("this checkpoint cannot hold a tensor as a key or an attribute");
  }
};

}  // namespace

std::string PickleWriter::write(const Value& root) && {
  op(Op::Proto);
  out_ += '\x02';
  value(root);
  op(Op::Stop);
  check_size(out_.size());
  return std::move(out_);
}

void PickleWriter::value(const Value& node) {
  if (node.identity() != nullptr) {
    if (const auto known = nodes_.find(node.identity()); known != nodes_.end()) {
      return memo(Op::BinGet, Op::LongBinGet, known->second);
    }
  }
  std::optional<NestingScope> scope;
  if (node.kind() >= Kind::List) {
    scope.emplace(depth_);
  }
  switch (node.kind()) {
    case Kind::None:
      return op(Op::None);
    case Kind::Bool:
      return boolean(node.as_bool());
    case Kind::Int:
      return integer(node.as_int());
    case Kind::Float:
      op(Op::BinFloat);
      return put<std::uint64_t>(out_,
                                __builtin_bswap64(std::bit_cast<std::uint64_t>(node.as_float())));
    case Kind::BigInt:
      counted(node.as<BigInt>().bytes.size() < 256 ? Op::Long1 : Op::Long4,
              node.as<BigInt>().bytes);
      break;
    case Kind::String:
      if (!is_utf8(node.as_string())) {
        fail<UsageError>("the string {} is not UTF-8; store it as Bytes", quote(node.as_string()));
      }
      text(node.as_string());
      break;
    case Kind::Bytes:
      bytes(node.as<Bytes>().data);
      break;
    case Kind::Tensor:
      tensor(node.as<Tensor>());
      break;
    case Kind::List:
      op(Op::EmptyList);
      remember(node);
      return items(node.as<List>().items);
    case Kind::Tuple:
      return tuple(node);
    case Kind::Dict:
      return dict(node);
    case Kind::Global:
      return global(node);
    case Kind::Object:
      return object(node);
  }
  remember(node);
}

void PickleWriter::integer(std::int64_t number) {
  if (number >= 0 && number <= 0xFF) {
    op(Op::BinInt1);
    put<std::uint8_t>(out_, static_cast<std::uint8_t>(number));
  } else if (number >= 0 && number <= 0xFFFF) {
    op(Op::BinInt2);
    put<std::uint16_t>(out_, static_cast<std::uint16_t>(number));
  } else if (number == static_cast<std::int32_t>(number)) {
    op(Op::BinInt);
    put<std::int32_t>(out_, static_cast<std::int32_t>(number));
  } else {
    // Always eight bytes, the only length that LibTorch reads.
    counted(Op::Long1, {reinterpret_cast<const char*>(&number), sizeof number});
  }
}

void PickleWriter::counted(Op code, std::string_view data) {
  check_size(data.size());
  op(code);
  if (code == Op::Long1) {
    put<std::uint8_t>(out_, static_cast<std::uint8_t>(data.size()));
  } else {
    put<std::uint32_t>(out_, static_cast<std::uint32_t>(data.size()));
  }
  out_ += data;
}

template <class Write>
void PickleWriter::shared_text(const Write& write_first) {
  if (const auto known = texts_.find(key_); known != texts_.end()) {
    return memo(Op::BinGet, Op::LongBinGet, known->second);
  }
  write_first();
  texts_.emplace(key_, memo_size_);
  memo(Op::BinPut, Op::LongBinPut, memo_size_++);
}

void PickleWriter::word(const std::string& utf8) {
  key_.assign("\n").append(utf8);
  shared_text([&] { text(utf8); });
}

void PickleWriter::name(std::string_view module, std::string_view qualified_name) {
  // Protocol 2 has no nested names.
  const auto levels = std::count(qualified_name.begin(), qualified_name.end(), '.');
  for (std::ptrdiff_t level = 0; level < levels; ++level) {
    name("builtins", "getattr");
  }
  std::size_t end = qualified_name.find('.');
  key_.assign(module).append("\n").append(qualified_name.substr(0, end)).append("\n");
  shared_text([&] {
    op(Op::Global);
    out_ += key_;
  });
  while (end != std::string_view::npos) {
    const std::size_t start = end + 1;
    end = qualified_name.find('.', start);
    text(qualified_name.substr(start, end - start));
    op(Op::Tuple2);
    op(Op::Reduce);
  }
}

void PickleWriter::bytes(std::string_view data) {
  std::string latin1;
  latin1.reserve(data.size() + data.size() / 2);
  for (const char byte : data) {
    append_utf8(latin1, static_cast<unsigned char>(byte));
  }
  name("_codecs", "encode");
  text(latin1);
  word("latin1");
  op(Op::Tuple2);
  op(Op::Reduce);
}

void PickleWriter::global(const Value& node) {
  name(node.as<Global>().module, node.as<Global>().name);
  remember(node);
}

void PickleWriter::object(const Value& node) {
  const auto& object = node.as<Object>();
  value(object.type);
  value(object.args);
  if (!object.keywords.is_none()) {
    value(object.keywords);
  }
  op(!object.keywords.is_none() ? Op::NewObjEx : object.via_new ? Op::NewObj : Op::Reduce);
  if (!remember(node)) {
    return;
  }
  items(object.items);
  entries(object.entries);
  if (!object.state_setter.is_none()) {
    value(object.state_setter);
    value(node);
    value(object.state);
    op(Op::Tuple2);
    op(Op::Reduce);
    op(Op::Pop);
  } else if (!object.state.is_none()) {
    value(object.state);
    op(Op::Build);
  }
}

void PickleWriter::items(const std::vector<Value>& values) {
  for (std::size_t first = 0; first < values.size(); first += kBatch) {
    op(Op::Mark);
    for (std::size_t i = first; i < std::min(first + kBatch, values.size()); ++i) {
      value(values[i]);
    }
    op(Op::Appends);
  }
}

void PickleWriter::entries(const std::vector<Dict::Entry>& pairs) {
  for (std::size_t first = 0; first < pairs.size(); first += kBatch) {
    op(Op::Mark);
    for (std::size_t i = first; i < std::min(first + kBatch, pairs.size()); ++i) {
      key(pairs[i].first);
      value(pairs[i].second);
    }
    op(Op::SetItems);
  }
}

void PickleWriter::tuple(const Value& node) {
  const auto& values = node.as<Tuple>().items;
  if (values.empty()) {
    return op(Op::EmptyTuple);
  }
  op(Op::Mark);
  for (const Value& item : values) {
    value(item);
  }
  op(Op::Tuple);
  remember(node);
}

void PickleWriter::dict(const Value& node) {
  const auto& dict = node.as<Dict>();
  if (dict.ordered) {
    name("collections", "OrderedDict");
    op(Op::EmptyTuple);
    op(Op::Reduce);
  } else {
    op(Op::EmptyDict);
  }
  remember(node);
  entries(dict.entries);
  if (dict.ordered && !dict.attributes.is_none()) {
    value(dict.attributes);
    op(Op::Build);
  }
}

bool PickleWriter::remember(const Value& node) {
  const auto [known, fresh] = nodes_.try_emplace(node.identity(), memo_size_);
  if (fresh) {
    memo(Op::BinPut, Op::LongBinPut, memo_size_++);
  } else {
    op(Op::Pop);
    memo(Op::BinGet, Op::LongBinGet, known->second);
  }
  return fresh;
}

void PickleWriter::memo(Op short_form, Op long_form, std::uint32_t index) {
  if (index <= 0xFF) {
    op(short_form);
    put<std::uint8_t>(out_, static_cast<std::uint8_t>(index));
  } else {
    op(long_form);
    put<std::uint32_t>(out_, index);
  }
}

std::string plain_pickle(const Value& value) { return PlainPickler().write(value); }

}  // namespace waypost
