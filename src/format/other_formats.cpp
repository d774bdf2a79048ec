#include "format/other_formats.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "format/msgpack.hpp"
#include "format/onnx.hpp"
#include "format/zip/reader.hpp"

namespace waypost {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start;
  OtherFormat format;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"version https://git-lfs",
     {"a Git LFS pointer, and not the file itself; run 'git lfs pull', after 'git lfs install' if "
      "Git LFS is not set up yet"}},
    {"/annex/objects/", {"a git-annex pointer, and not the file itself; run 'git annex get'"}},
    {"\x1f\x8b\x08", {"gzip data; unpack it with 'gunzip -c' first", true}},
    {"BZh",
     {"bzip2 data; if it is a joblib file that you trust, read it with joblib.load, or else unpack "
      "it with 'bunzip2 -c' first",
      true}},
    {"\xfd\x37zXZ",
     {"xz data; if it is a joblib file that you trust, read it with joblib.load, or else unpack it "
      "with 'unxz -c' first",
      true}},
    {"\x04\x22\x4d\x18",
     {"LZ4 data; if it is a joblib file that you trust, read it with joblib.load, or else unpack "
      "it with 'unlz4 -c' first",
      true}},
    {"\x28\xb5\x2f\xfd", {"zstd data; unpack it with 'unzstd -c' first", true}},
    {"\x93NUMPY", {"a NumPy array file; read it with numpy.load", true}},
    {"\x89HDF",
     {"an HDF5 file; read it with h5py.File or, if Keras wrote it, with keras.models.load_model or "
      "the model's load_weights",
      true}},
    {"PAR1", {"a Parquet table; read it with pyarrow.parquet.read_table", true}},
    {"ARROW1", {"an Arrow or Feather table; read it with pyarrow.feather.read_table", true}},
    {"MATLAB 5.0", {"a MATLAB file; read it with scipy.io.loadmat", true}},
    {"GGUF", {"a GGUF model; read it with gguf.GGUFReader", true}},
    {"PK\5\6", {"an empty zip file, with no record in it", true}},
});

// Returns the first bytes that gzip or zlib data stands for, or none if `head` is neither.
std::string inflated_start(std::string_view head) {
  constexpr int kGzipOrZlib = MAX_WBITS + 32;
  std::string start(256, '\0');
  z_stream stream{};
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(head.data()));
  stream.avail_in = static_cast<uInt>(head.size());
  stream.next_out = reinterpret_cast<Bytef*>(start.data());
  stream.avail_out = static_cast<uInt>(start.size());
  if (inflateInit2(&stream, kGzipOrZlib) == Z_OK) {
    inflate(&stream, Z_SYNC_FLUSH);
    inflateEnd(&stream);
  }
  start.resize(stream.total_out);
  return start;
}

// This format has no magic number, but Python always writes these settings and an unknown size.
bool is_lzma(std::string_view head) {
  return head.size() > 13 && head.starts_with("]\0\0"sv) &&
         head.substr(5, 8) == std::string(8, '\xff');
}

bool starts_like_a_pickle(std::string_view head) {
  if (head.size() > 1 && head[0] == '\x80') {
    return head[1] >= 2 && head[1] <= 5;
  }
  // Protocols 0 and 1 have no mark, so these are how a dict, a list and most objects start.
  constexpr std::array kStarts = {"(dp",   "(lp", "}q", "]q", "ccopy_reg\n", "ccollections\n",
                                  "cnumpy"};
  return std::ranges::any_of(kStarts, [&](const char* start) { return head.starts_with(start); });
}

// In torch's legacy format, a short first pickle is followed by one that holds the version 1001.
bool has_legacy_version(std::string_view head) {
  return head.substr(0, 40).find("M\xe9\x03.") != head.npos;
}

bool is_markup(std::string_view head) {
  std::string start(without_leading_space(head).substr(0, 9));
  for (char& c : start) {
    c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return start == "<!doctype" || start.starts_with("<html") || start.starts_with("<head") ||
         start.starts_with("<?xml") || start.starts_with("<!--");
}

// Whether `last` is the last byte that is no white space.
bool has_last_byte(const Source& source, char last) {
  const std::uint64_t size = std::min<std::uint64_t>(source.size(), 64);
  const std::string tail = source.read_string(source.size() - size, size);
  const std::size_t at = tail.find_last_not_of(" \t\r\n");
  return at != tail.npos && tail[at] == last;
}

OtherFormat identify_pickle(const Source& source, std::string_view head) {
  if (has_legacy_version(head)) {
    return {"a file in torch's legacy format whose first record was altered"};
  }
  if (!has_last_byte(source, '.')) {
    return {"a pickle that lacks the end of its record; was a save or copy cut off?"};
  }
  if (head.find("joblib.numpy_pickle") != head.npos) {
    return {"a joblib file; if you trust it, read it with joblib.load", true};
  }
  // Only an array shows that joblib wrote a file, and the first one may lie beyond the head.
  return {
      "a plain pickle, which torch.save did not write; if you trust it, read it with "
      "pickle.load, or with joblib.load if joblib wrote it",
      true};
}

OtherFormat identify_json(const Source& source, std::string_view head) {
  constexpr std::size_t kLongestReply = 1024;
  const auto has = [&](std::string_view text) { return head.find(text) != head.npos; };
  if (!has_last_byte(source, '}')) {
    return {"a JSON file that lacks the end of its record; was a save or copy cut off?"};
  }
  if (has("\"metadata\"") && has("\"total_size\"")) {
    return {"an index of shards that lacks its \"weight_map\" record; was a save or copy cut off?"};
  }
  if (head.size() < kLongestReply && (has("\"error\":\"") || has("\"error\": \""))) {
    return {
        "an error in JSON, most likely a server's reply in place of a download; fetch it again"};
  }
  return {"a JSON file, but no index of shards; read it with json.load", true};
}

// The names of a zip file's records.
class RecordNames {
 public:
  explicit RecordNames(std::vector<std::string> names) : names_(std::move(names)) {}

  // Whether there is such a record, in any folder.
  bool has(std::string_view name) const {
    return std::ranges::any_of(names_, [&](const std::string& each) { return is(each, name); });
  }
  bool all_end_with(std::string_view ending) const {
    return std::ranges::all_of(names_, [&](const auto& each) { return each.ends_with(ending); });
  }

 private:
  static bool is(std::string_view path, std::string_view name) {
    return path.ends_with(name) &&
           (path.size() == name.size() || path[path.size() - name.size() - 1] == '/');
  }

  std::vector<std::string> names_;
};

// A torch file that has lost one record is still told by its others. A record named "data.pkl" is
// not enough beside unrelated ones, since people give their own pickles that name.
bool may_be_torch(const RecordNames& names) {
  const bool has_pickle = names.has("data.pkl");
  const bool has_version = names.has("version");
  const bool has_contents = names.has("byteorder") || names.has("data/0");
  return names.has(kDigestEntry) || names.all_end_with("/data.pkl") ||
         (has_version && (has_pickle || has_contents || names.has("model.json"))) ||
         (has_pickle && has_contents);
}

std::optional<std::string_view> describe_records(const RecordNames& names) {
  if (names.has(".data/extern_modules")) {
    return "a torch.package archive; if you trust it, read it with torch.package.PackageImporter";
  }
  if ((names.has("archive_format") && names.has("archive_version")) ||
      names.has("serialized_exported_program.json")) {  // The second is as in torch 2.6.
    return "a program from torch.export; if you trust it, read it with torch.export.load";
  }
  if (may_be_torch(names)) {
    return std::nullopt;
  }
  if (names.all_end_with(".npy")) {
    return "a NumPy .npz archive; read it with numpy.load";
  }
  if (names.has("_stable_baselines3_version") || (names.has("data") && names.has("policy.pth"))) {
    return "a Stable-Baselines3 model; if you trust it, read it with its algorithm's load, such as "
           "stable_baselines3.PPO.load";
  }
  if (names.has("config.json") &&
      (names.has("model.weights.h5") || names.has("model.weights.npz") ||
       names.has("model.weights.json"))) {
    return "a Keras model; read it with keras.models.load_model";
  }
  return "a zip file, but no checkpoint: torch.save did not write it; open it with unzip or "
         "zipfile.ZipFile";
}

}  // namespace

std::string_view without_leading_space(std::string_view text) {
  text.remove_prefix(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

OtherFormat identify_other_format(const Source& source, std::string_view head) {
  if (head.empty()) {
    return {"an empty file, with not even a first record; was a save or copy cut off?"};
  }
  const std::string inflated = inflated_start(head);
  if (starts_like_a_pickle(inflated) && !has_legacy_version(inflated)) {
    return {
        "a joblib file or pickle, compressed with gzip or zlib; if you trust it, read it with "
        "joblib.load",
        true};
  }
  for (const Signature& signature : kSignatures) {
    if (head.starts_with(signature.start)) {
      return signature.format;
    }
  }
  if (is_lzma(head)) {
    return {
        "LZMA data; if it is a joblib file that you trust, read it with joblib.load, or else "
        "unpack it with 'unlzma -c' first",
        true};
  }
  if (is_markup(head)) {
    return {
        "an HTML or XML page, most likely a server's reply in place of a download; fetch it "
        "again"};
  }
  if (head.size() > 262 && head.substr(257, 5) == "ustar") {
    return {
        "a tar archive; unpack it or, if it is from torch 0.1 and you trust it, load it with "
        "torch.load(path, weights_only=False) and save it again",
        true};
  }
  if (starts_like_a_pickle(head)) {
    return identify_pickle(source, head);
  }
  if (is_msgpack_map(source)) {
    return {
        "a msgpack file, as Flax writes; read it with "
        "flax.serialization.msgpack_restore(open(path, 'rb').read())",
        true};
  }
  if (is_onnx_model(source)) {
    return {"an ONNX model; read it with onnx.load", true};
  }
  if (head.find_first_not_of('\0') == head.npos) {
    return {"a file that starts with zeros in place of a record, as after a crash in mid-write"};
  }
  if (without_leading_space(head).starts_with('{')) {
    return identify_json(source, head);
  }
  return {"no torch or safetensors file: its first record is of no known kind"};
}

std::optional<std::string_view> describe_foreign_zip(const Source& source) {
  try {
    return describe_records(RecordNames(list_zip_names(source)));
  } catch (const DamagedError&) {
    return std::nullopt;  // Reading it as a torch file says what is wrong.
  }
}

}  // namespace waypost
