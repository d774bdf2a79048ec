// Whole files. The seeds decide which format is explored.
#include "exercise.hpp"
#include "format/reader.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace waypost;
  for (const Check check : {Check::WholeFile, Check::Nothing}) {
    try {
      Reader reader(memory_source(bytes_of({data, size})), "the input", check);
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
