// Cuts an ARPA file into lines, and those into fields, in bounded memory.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "core/checker.h"
#include "seqkern/beam_search.h"

namespace seqkern::beam {

inline constexpr Checker kModelCheck{"NgramModel"};

// The start of a text, in quotes and with escapes for control characters.
std::string in_quotes(std::string_view text);

inline uint64_t eight_bytes_at(const char* address) {
  static_assert(std::endian::native == std::endian::little);
  uint64_t bytes = 0;
  std::memcpy(&bytes, address, sizeof(bytes));
  return bytes;
}

class ArpaLines {
 public:
  static constexpr size_t kMaxLineBytes = size_t{1} << 20;

  // So many bytes may be read from any place in a line, however near its end.
  static constexpr size_t kReadableBytes = 32;

  // Refuses a file that starts as some other format does.
  ArpaLines(const ByteSource& source, std::string_view name);

  // Moves to the next line that is not blank. False at the end of the file.
  bool advance();

  // The same for a reader that had no use for this line. So much in a row is refused as would fill a line.
  bool skip();

  std::string_view name() const { return name_; }
  int64_t number() const { return number_; }
  std::string_view text() const;  // Without the spaces around it.
  bool is_heading() const { return *start_ == '\\'; }

  // Empty when the line has no more.
  std::string_view next_field() {
    while (cursor_ != end_ && is_space(*cursor_)) ++cursor_;
    const char* first = cursor_;
    for (cursor_ = next_control(cursor_); !is_space(*cursor_);) cursor_ = next_control(cursor_ + 1);
    return {first, static_cast<size_t>(cursor_ - first)};
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    fail_at(number_, parts...);
  }

  template <class... Parts>
  [[noreturn]] void fail_at(int64_t line, const Parts&... parts) const {
    kModelCheck.fail<ValueError>(name_, ", line ", line, ": ", parts...);
  }

 private:
  static bool is_space(char byte) { return byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r'; }

  // The first space or byte below it. Every line ends in one.
  static const char* next_control(const char* address) {
    constexpr uint64_t kOnes = 0x0101010101010101;
    for (;; address += 8) {
      const uint64_t bytes = eight_bytes_at(address);
      const uint64_t below = (bytes - kOnes * (' ' + 1)) & ~bytes & kOnes * 0x80;
      if (below != 0) return address + std::countr_zero(below) / 8;
    }
  }

  bool next_line();
  bool next_filled_line();
  bool refill();

  const ByteSource& source_;
  std::string_view name_;
  std::vector<char> buffer_;
  size_t unread_ = 0;  // Where the next line starts.
  size_t filled_ = 0;
  bool has_ended_ = false;
  size_t skipped_ = 0;
  int64_t number_ = 0;
  const char *start_ = nullptr, *cursor_ = nullptr, *end_ = nullptr;
};

}  // namespace seqkern::beam
