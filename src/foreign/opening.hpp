// Opens a checkpoint of any shape, by the path under which it is listed, as one tree.
//
// A member is one file of a checkpoint that has several, and a manifest lists the members with
// their checksums. A part is a top-level entry of the tree, which is read from one member, or from
// an index and its shards.
//
//   The path is                          The tree is
//   a file, or a distributed checkpoint  its own
//   a Trainer's folder                   "model", a part for each other file, and "trainer_state"
//   a folder that Accelerate saved       "model", and a part for each other file
//   "<folder>/<name of a group>"         a part for each file, named without the shared suffix
#pragma once

#include <optional>
#include <span>
#include <string>

#include "catalog/state/record.hpp"
#include "format/reader.hpp"

namespace waypost {

// Given `keys`, which are dotted paths, the tree may lack the parts that they do not lead into.
// Members are compared with their manifest, and the large ones only when tensors are read.
// Throws DamagedFile, LimitError or IoError. For a folder that is no checkpoint, Orbax's included,
// the error is EISDIR.
Reader open_checkpoint(FileSystem& fs, const Path& path, Check check,
                       std::span<const std::string> keys = {});

// Reads every byte of what `open_checkpoint` opens, and reports an Orbax folder as foreign.
Report verify_checkpoint(FileSystem& fs, const Path& path);

// The record of the checkpoint at `path`, if it has one that is sound.
std::optional<Record> checkpoint_record(FileSystem& fs, const Path& path);

}  // namespace waypost
