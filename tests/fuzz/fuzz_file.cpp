// Whole files, and the folders of distributed checkpoints. The seeds decide which format is
// explored.
#include "exercise.hpp"
#include "format/reader.hpp"
#include "packed_folder.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace waypost;
  const std::string_view input(data, size);
  PackedFolder folder(input);
  for (const Check check : {Check::WholeFile, Check::Nothing}) {
    try {
      Reader reader = input.starts_with(PackedFolder::kMark)
                          ? Reader(folder, PackedFolder::kPath, check)
                          : Reader(memory_source(bytes_of(input)), "the input", check);
      reader.verify();
      const Value root = std::move(reader).load();
      exercise(root);
      if (check == Check::Nothing) {
        check_round_trip(root);
      }
    } catch (const Error&) {
      // Refusing is right. Crashing, hanging, leaking or any other exception is not.
    }
  }
  return 0;
}
