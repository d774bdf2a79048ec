// The JSON that the catalog stores. Decoding gives nothing for text that is not sound, and throws
// Error for a newer format version, which must not be mistaken for damage.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "catalog/state/record.hpp"

namespace waypost {

std::string encode(const Record& record);
std::string encode(const Settings& settings);
std::string encode(const Event& event);

std::optional<Record> decode_record(std::string_view json);
std::optional<Settings> decode_settings(std::string_view json);
std::optional<Event> decode_event(std::string_view json);

// "<CRC, 8 hex digits> <json>\n", for JSON that lies outside a checksummed file.
std::string checksummed_line(std::string_view json);
// The JSON of such a line, or an empty string.
std::string_view checked_json(std::string_view line);
// Whether this is the start of such a line, and not one that was whole and has been altered.
bool is_cut_short(std::string_view line);
// The line of a Shared event.
std::string shared_line();

}  // namespace waypost
