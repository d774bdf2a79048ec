// The opcodes of Python's pickle format that checkpoints use.
#pragma once

#include <cstdint>

namespace waypost {

enum class Op : std::uint8_t {
  // Protocols 0 and 1.
  Mark = '(',
  Stop = '.',
  Pop = '0',
  PopMark = '1',
  Dup = '2',
  TextFloat = 'F',
  TextInt = 'I',
  TextLong = 'L',
  TextGet = 'g',
  TextPut = 'p',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  BinFloat = 'G',
  None = 'N',
  BinPersId = 'Q',
  Reduce = 'R',
  BinString = 'T',
  ShortBinString = 'U',
  BinUnicode = 'X',
  Append = 'a',
  Appends = 'e',
  Build = 'b',
  Global = 'c',
  Dict = 'd',
  EmptyDict = '}',
  BinGet = 'h',
  LongBinGet = 'j',
  List = 'l',
  EmptyList = ']',
  Obj = 'o',
  BinPut = 'q',
  LongBinPut = 'r',
  SetItem = 's',
  SetItems = 'u',
  Tuple = 't',
  EmptyTuple = ')',
  // Protocol 2.
  Proto = 0x80,
  NewObj = 0x81,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  NewTrue = 0x88,
  NewFalse = 0x89,
  Long1 = 0x8A,
  Long4 = 0x8B,
  // Protocols 3 to 5.
  BinBytes = 'B',
  ShortBinBytes = 'C',
  ShortBinUnicode = 0x8C,
  BinUnicode8 = 0x8D,
  BinBytes8 = 0x8E,
  EmptySet = 0x8F,
  AddItems = 0x90,
  FrozenSet = 0x91,
  NewObjEx = 0x92,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
  ByteArray8 = 0x96,
};

}  // namespace waypost
