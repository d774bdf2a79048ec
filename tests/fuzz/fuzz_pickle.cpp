// The pickle parser alone, where no checksum turns changed input away.
#include "exercise.hpp"
#include "format/dcp/metadata.hpp"
#include "format/pickle/numpy.hpp"
#include "format/torch/dialect.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace waypost;
  try {
    CycleGuard cycles;
    TorchDialect dialect;
    Value root = parse_pickle({data, size}, dialect, cycles).root;
    exercise(root);
    lower_numpy_arrays(root);
    exercise(root);
  } catch (const Error&) {
    // Refusing is right. Crashing, hanging, leaking or any other exception is not.
  }
  try {
    parse_dcp_metadata({data, size});
  } catch (const Error&) {
    // Likewise.
  }
  return 0;
}
