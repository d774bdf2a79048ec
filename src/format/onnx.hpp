// Recognizes an ONNX model. It is one protobuf message, which has no magic number, so the only sign
// of it is that it has the required fields, and that its fields add up to the size of the file.
#pragma once

#include "io/source.hpp"

namespace waypost {

// Reads only the headers of the outermost fields. Throws IoError.
bool is_onnx_model(const Source& source);

}  // namespace waypost
