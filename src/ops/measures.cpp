#include "ops/measures.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "io/progress.hpp"
#include "value/dtype_table.hpp"
#include "value/geometry.hpp"
#include "value/numbers.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kSliceItems = 2048;  // Their doubles stay in the processor's cache.

bool holds_numbers(DType dtype) {
  return values_per_item(dtype) == 1 && (dtype < DType::Bits8 || dtype > DType::Bits4x2);
}

// A scale or zero point, as a view with the shape of the tensor that it applies to.
std::optional<Tensor> spread(const Tensor& tensor, const std::vector<Value>& parameters,
                             std::size_t which) {
  const Value& given = parameters[which];
  Tensor view;
  Tensor::Shape strides(tensor.shape.size());
  if (given.kind() == Kind::Int || given.kind() == Kind::Float) {
    view = Tensor::zeros(DType::Float64, {});
    view.elements<double>()[0] = given.as_float();
  } else if (given.kind() == Kind::Tensor && parameters.back().kind() == Kind::Int) {
    view = given.as<Tensor>();
    const auto axis = static_cast<std::size_t>(parameters.back().as_int());
    if (axis >= strides.size() || view.shape != Tensor::Shape{tensor.shape[axis]} ||
        !holds_numbers(view.dtype) || numbers_per_item(view.dtype) > 1) {
      return std::nullopt;
    }
    strides[axis] = view.strides[0];
  } else {
    return std::nullopt;
  }
  view.shape = tensor.shape;
  view.strides = std::move(strides);
  return view;
}

// The numbers of one tensor, a batch at a time.
class Operand {
 public:
  explicit Operand(const Tensor& tensor) {
    const bool packed = values_per_item(tensor.dtype) > 1;  // Its strides split bytes.
    views_.push_back(packed ? whole_storage(tensor.storage, DType::UInt8) : tensor);
    const auto* parameters = tensor.quantization.get_if<Tuple>();
    if (!packed && parameters != nullptr && parameters->items.size() >= 3) {
      const auto scale = spread(tensor, parameters->items, 1);
      const auto zero_point = spread(tensor, parameters->items, 2);
      if (scale && zero_point) {
        views_.insert(views_.end(), {*scale, *zero_point});
      }
    }
    batches_.resize(views_.size());
  }

  std::vector<Tensor>& views() { return views_; }
  const Tensor& tensor() const { return views_.front(); }

  void read(Input& input, std::uint64_t first, std::uint64_t count) {
    for (std::size_t i = 0; i < views_.size(); ++i) {
      batches_[i].resize(count * item_size(views_[i].dtype));
      read_elements(input, views_[i], first, batches_[i]);
    }
    finish_work(batches_.front().size());
  }

  const std::byte* item(std::uint64_t at, std::size_t view = 0) const {
    return &batches_[view][at * item_size(views_[view].dtype)];
  }

  std::span<const double> numbers(std::uint64_t at, std::uint64_t count) {
    numbers_.resize(count * numbers_per_item(tensor().dtype));
    decode_numbers(tensor().dtype, item(at), numbers_);
    for (std::size_t view = views_.size() - 1; view > 0; --view) {
      parameters_.resize(count);
      decode_numbers(views_[view].dtype, item(at, view), parameters_);
      for (std::size_t i = 0; i < count; ++i) {
        numbers_[i] = view == 2 ? numbers_[i] - parameters_[i] : numbers_[i] * parameters_[i];
      }
    }
    return numbers_;
  }

 private:
  std::vector<Tensor> views_;  // The tensor; then its scale and zero point, if it is quantized.
  std::vector<std::vector<std::byte>> batches_;
  std::vector<double> numbers_;
  std::vector<double> parameters_;
};

// Returns how many elements each remaining one stands for.
std::uint64_t simplify(std::initializer_list<Operand*> operands) {
  std::vector<Tensor*> views;
  for (Operand* operand : operands) {
    for (Tensor& view : operand->views()) {
      views.push_back(&view);
    }
  }
  order_as_stored(views);
  return drop_repeats(views);
}

template <class Visit>
void in_steps(std::uint64_t total, std::uint64_t step, const Visit& visit) {
  for (std::uint64_t at = 0; at < total; at += step) {
    visit(at, std::min(step, total - at));
  }
}

template <class Sum>
Statistics tally(Input& input, Operand& operand) {
  const bool complex = is_complex(operand.tensor().dtype);
  Statistics result;
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  Sum sum = 0;
  std::uint64_t finite = 0;
  in_steps(operand.tensor().element_count(), kBatchItems, [&](auto first, auto batch) {
    operand.read(input, first, batch);
    in_steps(batch, kSliceItems, [&](auto at, auto count) {
      const auto numbers = operand.numbers(at, count);
      Sum partial = 0;
      for (std::size_t i = 0; i < numbers.size(); i += complex ? 2 : 1) {
        const double number = complex ? std::hypot(numbers[i], numbers[i + 1]) : numbers[i];
        if (std::isfinite(number)) {
          low = std::min(low, number);
          high = std::max(high, number);
          partial += number;
          ++finite;
        } else {
          ++(std::isnan(number) ? result.nans : result.infinities);
        }
      }
      sum += partial;
    });
  });
  if (finite > 0) {
    result.min = low;
    result.max = high;
    result.mean = static_cast<double>(sum / static_cast<Sum>(finite));
  }
  return result;
}

// Doubles cannot tell large 64-bit integers apart.
template <class Integer>
double integer_gap(const std::byte* a, const std::byte* b) {
  Integer x = 0;
  Integer y = 0;
  std::memcpy(&x, a, sizeof x);
  std::memcpy(&y, b, sizeof y);
  return static_cast<double>(static_cast<std::uint64_t>(std::max(x, y)) -
                             static_cast<std::uint64_t>(std::min(x, y)));
}

double gap_between(double x, double y) {
  return x == y || (std::isnan(x) && std::isnan(y)) ? 0 : std::fabs(x - y);
}

template <class Sum>
Distance compare(Input& first, Operand& a, Input& second, Operand& b) {
  const DType dtype = a.tensor().dtype;
  const bool exact = dtype == b.tensor().dtype && (dtype == DType::Int64 || dtype == DType::UInt64);
  const auto exact_gap =
      dtype == DType::Int64 ? integer_gap<std::int64_t> : integer_gap<std::uint64_t>;
  const bool pairs = numbers_per_item(dtype) == 2;
  Distance result;
  Sum change = 0;
  Sum base = 0;
  in_steps(a.tensor().element_count(), kBatchItems, [&](auto start, auto batch) {
    a.read(first, start, batch);
    b.read(second, start, batch);
    in_steps(batch, kSliceItems, [&](auto at, auto count) {
      const auto xs = a.numbers(at, count);
      const auto ys = b.numbers(at, count);
      for (std::size_t i = 0; i < xs.size(); ++i) {
        const double x = xs[i];
        base += std::isfinite(x) ? static_cast<Sum>(x) * x : 0;
        if (x == 0 && ys[i] == 0 && std::signbit(x) != std::signbit(ys[i])) {
          ++result.flipped_zeros;
        }
      }
      for (std::size_t i = 0; i < count; ++i) {
        const double gap = exact   ? exact_gap(a.item(at + i), b.item(at + i))
                           : pairs ? std::hypot(gap_between(xs[2 * i], ys[2 * i]),
                                                gap_between(xs[2 * i + 1], ys[2 * i + 1]))
                                   : gap_between(xs[i], ys[i]);
        result.changed += gap != 0 ? 1 : 0;
        result.largest = std::max(result.largest, gap);
        change += static_cast<Sum>(gap) * gap;
      }
    });
  });
  result.relative = change == 0 ? 0 : static_cast<double>(std::sqrt(change / base));
  result.largest = std::isnan(change) ? result.relative : result.largest;
  return result;
}

}  // namespace

std::uint64_t pass_bytes(const Tensor& tensor) {
  Operand operand(tensor);
  simplify({&operand});
  return holds_numbers(tensor.dtype) ? operand.tensor().size_bytes() : 0;
}

std::uint64_t pass_bytes(const Tensor& a, const Tensor& b) {
  Operand first(a);
  Operand second(b);
  simplify({&first, &second});
  return first.tensor().size_bytes() + second.tensor().size_bytes();
}

std::optional<Statistics> measure(Input& input, const Tensor& tensor) {
  if (!holds_numbers(tensor.dtype)) {
    return std::nullopt;
  }
  Operand operand(tensor);
  const std::uint64_t repeats = simplify({&operand});
  Statistics result =
      is_double(tensor.dtype) ? tally<long double>(input, operand) : tally<double>(input, operand);
  result.nans *= repeats;
  result.infinities *= repeats;
  return result;
}

bool are_comparable(const Tensor& a, const Tensor& b) {
  if (a.shape != b.shape) {
    return false;
  }
  if (values_per_item(a.dtype) > 1) {
    return a.dtype == b.dtype && a.offset == b.offset && a.strides == b.strides &&
           a.storage->size_bytes == b.storage->size_bytes;
  }
  return a.dtype == b.dtype || (holds_numbers(a.dtype) && holds_numbers(b.dtype) &&
                                numbers_per_item(a.dtype) == numbers_per_item(b.dtype) &&
                                is_complex(a.dtype) == is_complex(b.dtype));
}

Distance measure_distance(Input& first, const Tensor& a, Input& second, const Tensor& b) {
  Operand ours(a);
  Operand theirs(b);
  const std::uint64_t repeats = simplify({&ours, &theirs});
  Distance result = is_double(a.dtype) || is_double(b.dtype)
                        ? compare<long double>(first, ours, second, theirs)
                        : compare<double>(first, ours, second, theirs);
  result.changed *= repeats;
  result.flipped_zeros *= repeats;
  return result;
}

}  // namespace waypost
