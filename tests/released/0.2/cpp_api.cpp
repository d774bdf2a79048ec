// The C++ names of Waypost 0.2. The tests compile this file, which holds later releases to them.
// Each function takes what a caller would have, and makes every call. None is ever run.
#include <concepts>
#include <waypost/waypost.hpp>

namespace released_0_2 {

using namespace waypost;
using Names = std::vector<std::string>;

// Compiles only if the result can be used as that type.
template <class T>
void gives(const std::type_identity_t<T>& /*result*/) {}

template <class... Kinds>
constexpr bool kAreErrors = (std::derived_from<Kinds, Error> && ...);
static_assert(std::derived_from<Error, std::runtime_error>);
static_assert(kAreErrors<BusyError, DamagedError, IoError, LimitError, MismatchError, TimeoutError,
                         UnsafeError, UsageError>);
static_assert(std::same_as<Path, std::filesystem::path>);
static_assert(std::same_as<Seconds, std::chrono::duration<double>>);
static_assert(std::same_as<Metrics, std::map<std::string, double>>);

void errors(const Path& path) {
  const IoError error(1, path, "action");
  gives<IoError>({error.code(), error.path(), error.action(), error.remedy()});
  gives<std::string>(error.reason());
  set_warning_handler([](const std::string& /*message*/) {});
}

void dtypes() {
  using enum DType;
  for (const DType each :
       {Bool,           UInt8,      Int8,           UInt16,        Int16,         UInt32,
        Int32,          UInt64,     Int64,          Float16,       BFloat16,      Float32,
        Float64,        Complex32,  BComplex32,     Complex64,     Complex128,    Float8E4M3FN,
        Float8E4M3FNUZ, Float8E5M2, Float8E5M2FNUZ, Float8E5M3FNU, Float8E8M0FNU, Float4E2M1FNX2,
        Bits8,          Bits16,     Bits1x8,        Bits2x4,       Bits4x2,       QInt8,
        QUInt8,         QInt32,     QUInt4x2,       QUInt2x4}) {
    gives<std::size_t>(item_size(each));
    gives<std::optional<DType>>(dtype_from_name(dtype_name(each)));
  }
}

void values(const Value& value, const Tensor& tensor) {
  gives<std::vector<Kind>>({Kind::None, Kind::Bool, Kind::Int, Kind::Float, Kind::BigInt,
                            Kind::String, Kind::Bytes, Kind::List, Kind::Tuple, Kind::Dict,
                            Kind::Tensor, Kind::Global, Kind::Object, value.kind()});
  gives<std::vector<Value>>({Value(), true, 1, 0.5, "text", std::string(), tensor,
                             BigInt{.bytes = ""}, Bytes{.data = ""}, List{.items = {}},
                             Tuple{.items = {}}, Dict{{"key", 1}}, value.at("key")});
  gives<bool>(value.is_none() || value.as_bool() || value.identity() == nullptr);
  gives<std::int64_t>(value.as_int());
  gives<double>(value.as_float());
  gives<std::string>(value.as_string());
  gives<Dict*>(value.get_if<Dict>());

  auto& dict = value.as<Dict>();
  gives<const Value*>(dict.find("key"));
  dict.set("key", dict.attributes);
  gives<std::vector<Dict::Entry>>(dict.entries);
  gives<bool>(dict.ordered);
  const Global global{.module = "module", .name = "name"};
  gives<std::string>(global.full_name());
  gives<Value>(Object{.type = global,
                      .args = {},
                      .via_new = false,
                      .keywords = {},
                      .state = {},
                      .state_setter = {},
                      .items = {},
                      .entries = {}});
}

void tensors(const Tensor& tensor, const std::shared_ptr<void>& owner) {
  using Role = Tensor::Role;
  gives<std::vector<Tensor>>({Tensor::zeros(tensor.dtype, tensor.shape), tensor.clone(),
                              Tensor::view(tensor.data(), tensor.dtype, tensor.strides),
                              Tensor::view(tensor.data(), tensor.dtype, Tensor::Shape(), owner)});
  gives<std::uint64_t>(tensor.element_count() + tensor.size_bytes());
  gives<std::int64_t>(tensor.offset);
  gives<std::span<float>>(tensor.elements<float>());
  gives<bool>(tensor.is_contiguous() || tensor.requires_grad || tensor.conjugated ||
              tensor.negated);
  gives<std::vector<Role>>({tensor.role, Role::Plain, Role::Parameter, Role::NumPy, Role::Storage});
  gives<std::vector<Value>>({tensor.quantization, tensor.subclass, tensor.attributes});
  gives<std::shared_ptr<Storage>>(tensor.storage);
  gives<Storage>({.data = nullptr, .size_bytes = 0, .device = "cpu", .owner = owner});
}

void files(const Value& value, const Path& path) {
  save(value, path);
  const Pending<Path> pending = save_async(value, path);
  gives<bool>(pending.done());
  gives<Path>(pending.wait() / pending.wait(Seconds(1)));
  gives<Value>(load(path));
  gives<Value>(load(path, LoadOptions{.keys = Names(), .verify = true}));
  gives<Value>(average({path}));
  gives<Value>(average({path}, "model", AverageOptions{.keep_rest = true}));
  const Report report = verify(path);
  gives<bool>(report.ok() && report.checksummed && report.foreign);
  gives<Names>(report.problems);
}

void rules(const Last& last, const Best& best, const Every& every) {
  gives<std::vector<KeepRule>>({Last(last.n), Last(last.n, last.only), Best(1, "loss", Mode::Min),
                                Best(1, "accuracy", Mode::Max),
                                Best(best.n, best.metric, best.mode, best.only), Every(every.steps),
                                Every(every.time), Every(every.steps, every.only),
                                Every(every.time, every.only)});
  static_assert(std::equality_comparable<KeepRule>);
}

void checkpoints(const Checkpoint& each) {
  gives<Checkpoint>({each.path, each.step, each.metrics, each.time, each.size, each.pinned,
                     each.commit, each.diverged, each.slim});
  gives<Value>(each.info());
}

void views(const Path& path, const Checkpoint& each) {
  const RunView view = open(path);
  gives<std::vector<RunView>>(runs(view.path()));
  gives<std::vector<std::vector<Checkpoint>>>(
      {view.checkpoints(), view.history(), view.prune(), view.prune({Last(1)}, true)});
  gives<std::vector<std::optional<Checkpoint>>>(
      {view.latest(), view.best(), view.worst(), view.pin(Which::Latest), view.unpin(Which::Best),
       view.rewind(1), view.report(each, each.metrics), view.follow().next()});
  gives<std::optional<Best>>(view.ranking());
  Hold hold = view.hold(Selector(path));
  gives<Checkpoint>(hold.checkpoint());
  hold.release();
  Follower follower = view.follow(Seconds(1));
  follower.close();
}

void training(const Path& path, const Metrics& metrics) {
  static_assert(std::derived_from<Run, RunView> && std::movable<Run>);
  gives<Run>(Run(path));
  Run run(path, RunOptions{.keep = {Last(1)},
                           .every = {Every(1)},
                           .filename = "{step}.pt",
                           .stop_on = {1},
                           .max_staging_bytes = 1,
                           .config = Dict{},
                           .overhead = Overhead(Overhead(0.5).share)});
  const auto capture = [] { return Value(); };
  const auto take = [](const Value& /*saved*/) {};
  run.track("plain", capture, take);
  run.track("checked", capture, take, take);
  run.track("trained", capture, take, take, [] { return Names(); });
  gives<std::optional<Checkpoint>>(run.resume());
  run.resume(Which::Best,
             ResumeOptions{.init = path, .only = Names(), .skip = Names(), .strict = true});
  gives<Checkpoint>(run.rewind(1));
  gives<Pending<Checkpoint>>(run.save(run.step()));
  run.save(1, metrics, SaveOptions{.state = Dict{}, .pin = true, .wait = true});
  gives<bool>(run.due(1) || run.due(1, true) || run.stopping() || run.is_best(metrics));
  const Stats stats = run.stats();
  gives<Stats>({stats.saves, stats.blocked_s, stats.write_s, stats.bytes, stats.overhead});
  run.wait();
  run.wait(Seconds(1));
  run.close();
  run.close(Seconds(1));
}

void stores(const std::string& key, const Value& value) {
  SharedStore store = SharedStore::open(SharedStore(key).name() + SharedStore().name());
  store.set(key, value);
  store.update(store.get_many(store.keys()));
  store.append(key, store.increment(key), store.increment(key, 2));
  store.load_state_dict(store.state_dict());
  gives<std::vector<std::optional<Value>>>({store.get(key), store.view(key)});
  gives<bool>(store.contains(key) || store.erase(key) || store.pull(key, value));
  gives<std::vector<std::pair<Value, Value>>>(store.series(key));
  gives<Names>(store.series_keys());
  gives<std::uint64_t>(store.wait(key, store.version(key)) + store.wait(key, 0, Seconds(1)));
  store.close();
}

}  // namespace released_0_2
