// The whole C++ API. What lies in a namespace `detail`, or takes a type from one, is private.
#pragma once

#include "waypost/checkpoint.hpp"
#include "waypost/dtype.hpp"
#include "waypost/errors.hpp"
#include "waypost/files.hpp"
#include "waypost/keep.hpp"
#include "waypost/pending.hpp"
#include "waypost/run.hpp"
#include "waypost/store.hpp"
#include "waypost/value.hpp"
