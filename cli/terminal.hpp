// Output for people. Colour and progress bars appear only on a terminal.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "value/messages.hpp"

namespace waypost::cli {

enum class Colour : std::uint8_t { None, Bold, Dim, Red, Green, Yellow };

// Whether the descriptor is a terminal that takes control codes.
bool is_terminal(int descriptor);

// Escapes `text`, and colours it on a terminal.
std::string paint(std::string_view text, Colour colour);

void print_line(std::string_view line);
void print_error(std::string_view message);

// These give text such as "3 min" and "2 files".
std::string age_text(double seconds);
std::string count_text(std::uint64_t count, std::string_view noun);

// Draws one block character for each value, or for the mean of several. NaN leaves a gap.
std::string sparkline(std::span<const double> values, std::size_t most_characters);

class Table {
 public:
  struct Cell {
    std::string text;  // Escaped when printed.
    Colour colour = Colour::None;
  };

  // One letter for each column: 'l' or 'r'.
  explicit Table(std::string alignments) : alignments_(std::move(alignments)) {}

  void add(std::vector<Cell> row) { rows_.push_back(std::move(row)); }
  void print() const;

 private:
  std::string alignments_;
  std::vector<std::vector<Cell>> rows_;
};

}  // namespace waypost::cli
