#include "value/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace waypost {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A floating-point format of at most 16 bits. Codes are given without their sign.
struct Narrow {
  int mantissa_bits;
  int bias;
  unsigned sign;      // The sign's bit, or 0 for none.
  unsigned largest;   // The last finite code.
  unsigned overflow;  // What larger numbers become: infinity, `largest` or `nan`.
  unsigned nan;       // Equal to `sign` where it takes the place of negative zero.
};

constexpr Narrow kHalf{10, 15, 0x8000, 0x7BFF, 0x7C00, 0x7E00};
constexpr Narrow kBrain{7, 127, 0x8000, 0x7F7F, 0x7F80, 0x7FC0};
constexpr Narrow kE4M3{3, 7, 0x80, 0x7E, 0x7E, 0x7F};
constexpr Narrow kE4M3UZ{3, 8, 0x80, 0x7F, 0x80, 0x80};
constexpr Narrow kE5M2{2, 15, 0x80, 0x7B, 0x7C, 0x7F};
constexpr Narrow kE5M2UZ{2, 16, 0x80, 0x7F, 0x80, 0x80};
constexpr Narrow kE5M3{3, 15, 0, 0xFE, 0xFE, 0xFF};
constexpr Narrow kE2M1{1, 1, 0x8, 0x7, 0x7, 0x7};  // It has no NaN.

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52U);
}

double value_of(const Narrow& format, unsigned bits) {
  const unsigned code = bits & ~format.sign;
  if (bits == format.nan && format.nan == format.sign) {
    return kNaN;
  }
  const unsigned one = 1U << format.mantissa_bits;
  const int exponent = std::max(static_cast<int>(code / one), 1) - format.bias;
  double size =
      (code < one ? code : one + code % one) * power_of_two(exponent - format.mantissa_bits);
  if (code > format.largest) {
    if (code != format.overflow) {
      return kNaN;
    }
    size = kInfinity;
  }
  return code == bits ? size : -size;
}

template <const Narrow& kFormat>
double widen(unsigned bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values(kFormat.sign > 0xFF ? 0x10000 : 0x100);
    for (unsigned code = 0; code < values.size(); ++code) {
      values[code] = static_cast<float>(value_of(kFormat, code));
    }
    return values;
  }();
  return table[bits];
}

template <const Narrow& kFormat>
unsigned narrow(double number) {
  constexpr int kDropped = 52 - kFormat.mantissa_bits;
  const double size = std::fabs(number);
  std::uint64_t code = kFormat.nan;
  if (size < power_of_two(1 - kFormat.bias)) {
    // The last place of this sum is one subnormal step, so the addition does the rounding.
    constexpr double kAnchor = power_of_two(1 - kFormat.bias + kDropped);
    code = std::bit_cast<std::uint64_t>(size + kAnchor) - std::bit_cast<std::uint64_t>(kAnchor);
  } else if (!std::isnan(size)) {
    const auto bits = std::bit_cast<std::uint64_t>(size);
    const std::uint64_t half = (std::uint64_t{1} << (kDropped - 1)) - 1 + (bits >> kDropped & 1U);
    code = ((bits + half) >> kDropped) -
           (static_cast<std::uint64_t>(1023 - kFormat.bias) << kFormat.mantissa_bits);
    code = code > kFormat.largest ? kFormat.overflow : code;
  }
  const bool has_sign = code != 0 || kFormat.nan != kFormat.sign;
  return static_cast<unsigned>(code) | (std::signbit(number) && has_sign ? kFormat.sign : 0);
}

// E8M0 is a bare exponent: it has no sign, no zero, and no last bit to make even, so ties go up.
double widen_exponent(unsigned code) {
  return code == 0xFF ? kNaN : power_of_two(static_cast<int>(code) - 127);
}

unsigned narrow_exponent(double number) {
  const auto bits = std::bit_cast<std::uint64_t>(std::fabs(number));
  const auto exponent = static_cast<int>((bits + (std::uint64_t{1} << 51U)) >> 52U) - 1023;
  return static_cast<unsigned>(std::clamp(exponent + 127, 0, 0xFF));
}

template <class Item, class Convert>
void decode_each(const std::byte* from, std::span<double> into, const Convert& convert) {
  for (std::size_t i = 0; i < into.size(); ++i) {
    Item item{};
    std::memcpy(&item, from + i * sizeof item, sizeof item);
    into[i] = convert(item);
  }
}

template <class Item, class Convert>
void encode_each(std::span<const double> from, std::byte* into, const Convert& convert) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    const auto item = static_cast<Item>(convert(from[i]));
    std::memcpy(into + i * sizeof item, &item, sizeof item);
  }
}

template <class Item>
struct Native {
  static void decode(const std::byte* from, std::span<double> into) {
    decode_each<Item>(from, into, [](Item item) { return static_cast<double>(item); });
  }
  static void encode(std::span<const double> from, std::byte* into) {
    encode_each<Item>(from, into, [](double number) { return number; });
  }
};

template <class Item, double (*kWiden)(unsigned), unsigned (*kNarrow)(double)>
struct Coded {
  static void decode(const std::byte* from, std::span<double> into) {
    decode_each<Item>(from, into, [](Item item) { return kWiden(item); });
  }
  static void encode(std::span<const double> from, std::byte* into) {
    encode_each<Item>(from, into, [](double number) { return kNarrow(number); });
  }
};

template <const Narrow& kFormat, class Item = std::uint8_t>
using Small = Coded<Item, widen<kFormat>, narrow<kFormat>>;

struct Nibbles {
  static void decode(const std::byte* from, std::span<double> into) {
    for (std::size_t i = 0; i < into.size(); ++i) {
      into[i] = widen<kE2M1>(std::to_integer<unsigned>(from[i / 2]) >> (i % 2 * 4) & 0xFU);
    }
  }
  static void encode(std::span<const double> from, std::byte* into) {
    for (std::size_t i = 0; i < from.size(); i += 2) {
      into[i / 2] =
          static_cast<std::byte>(narrow<kE2M1>(from[i]) | narrow<kE2M1>(from[i + 1]) << 4U);
    }
  }
};

template <class Use>
void with_codec(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::Int8:
    case DType::QInt8:
      return use(Native<std::int8_t>());
    case DType::UInt16:
    case DType::Bits16:
      return use(Native<std::uint16_t>());
    case DType::Int16:
      return use(Native<std::int16_t>());
    case DType::UInt32:
      return use(Native<std::uint32_t>());
    case DType::Int32:
    case DType::QInt32:
      return use(Native<std::int32_t>());
    case DType::UInt64:
      return use(Native<std::uint64_t>());
    case DType::Int64:
      return use(Native<std::int64_t>());
    case DType::Float16:
    case DType::Complex32:
      return use(Small<kHalf, std::uint16_t>());
    case DType::BFloat16:
    case DType::BComplex32:
      return use(Small<kBrain, std::uint16_t>());
    case DType::Float32:
    case DType::Complex64:
      return use(Native<float>());
    case DType::Float64:
    case DType::Complex128:
      return use(Native<double>());
    case DType::Float8E4M3FN:
      return use(Small<kE4M3>());
    case DType::Float8E4M3FNUZ:
      return use(Small<kE4M3UZ>());
    case DType::Float8E5M2:
      return use(Small<kE5M2>());
    case DType::Float8E5M2FNUZ:
      return use(Small<kE5M2UZ>());
    case DType::Float8E5M3FNU:
      return use(Small<kE5M3>());
    case DType::Float8E8M0FNU:
      return use(Coded<std::uint8_t, widen_exponent, narrow_exponent>());
    case DType::Float4E2M1FNX2:
      return use(Nibbles());
    default:
      return use(Native<std::uint8_t>());
  }
}

void negate_integers(std::span<std::byte> items, std::size_t width) {
  for (std::size_t at = 0; at < items.size(); at += width) {
    std::uint64_t number = 0;
    std::memcpy(&number, &items[at], width);
    number = 0 - number;
    std::memcpy(&items[at], &number, width);
  }
}

}  // namespace

void decode_numbers(DType dtype, const std::byte* from, std::span<double> into) {
  with_codec(dtype, [&](auto codec) { codec.decode(from, into); });
}

void encode_numbers(DType dtype, std::span<const double> from, std::byte* into) {
  with_codec(dtype, [&](auto codec) { codec.encode(from, into); });
}

void resolve_signs(DType dtype, bool conjugated, bool negated, std::span<std::byte> items) {
  conjugated = conjugated && is_complex(dtype);
  const std::size_t width = item_size(dtype);
  if (!conjugated && !negated) {
    return;
  }
  if (!is_fractional(dtype)) {
    return negate_integers(items, width);
  }
  constexpr std::size_t kStepBytes = 16U << 10U;
  std::vector<double> numbers;
  for (std::size_t at = 0; at < items.size(); at += kStepBytes) {
    numbers.resize(std::min(kStepBytes, items.size() - at) / width * numbers_per_item(dtype));
    decode_numbers(dtype, &items[at], numbers);
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = negated != (conjugated && i % 2 == 1) ? -numbers[i] : numbers[i];
    }
    encode_numbers(dtype, numbers, &items[at]);
  }
}

}  // namespace waypost
