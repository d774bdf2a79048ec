// Waypost for LibTorch, in the layouts that Python uses. Header-only: the caller links LibTorch.
#pragma once

#include "waypost/libtorch/generators.hpp"
#include "waypost/libtorch/modules.hpp"
#include "waypost/libtorch/optimizers.hpp"
#include "waypost/libtorch/tensors.hpp"
#include "waypost/waypost.hpp"
