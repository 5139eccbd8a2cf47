#include "beam/arpa_lines.h"

#include <utility>

namespace seqkern::beam {
namespace {

// Small enough to stay in the cache between being read and being parsed.
constexpr size_t kChunkBytes = size_t{1} << 16;
// For a last line's missing line feed, and for reading past it.
constexpr size_t kPadding = 1 + ArpaLines::kReadableBytes;

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

constexpr std::pair<std::string_view, const char*> kOtherFormats[] = {
    {"mmap lm ", "a KenLM binary file"},
    {"SRILM_BINARY", "an SRILM binary file"},
    {"blmt", "an IRSTLM binary file"},
    {"Qblmt", "an IRSTLM binary file"},
    {"\x1f\x8b", "compressed with gzip"},
    {"BZh", "compressed with bzip2"},
    {"\xfd\x37zXZ", "compressed with xz"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd"},
    {"PK\x03\x04", "a ZIP archive"},
    {"\xff\xfe", "in UTF-16"},
    {"\xfe\xff", "in UTF-16"},
    {"version https://git-lfs", "a Git LFS pointer"}};
constexpr size_t kLongestSignature = 32;

}  // namespace

std::string in_quotes(std::string_view text) {
  constexpr size_t kMostShown = 60;
  std::string shown = "'";
  for (const unsigned char byte : text.substr(0, kMostShown)) {
    if (byte >= ' ' && byte != 0x7f) {
      shown += static_cast<char>(byte);
    } else if (byte == '\t') {
      shown += ' ';
    } else {
      shown += {'\\', 'x', "0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
  }
  return shown + (text.size() > kMostShown ? "...'" : "'");
}

ArpaLines::ArpaLines(const ByteSource& source, std::string_view name) : source_(source), name_(name) {
  while (filled_ < kLongestSignature && refill()) continue;
  const std::string_view start(buffer_.data(), filled_);
  for (const auto& [signature, format] : kOtherFormats) {
    kModelCheck.value(!start.starts_with(signature), name_, " is ", format,
                      ", expected the text of an ARPA file, in UTF-8");
  }
  kModelCheck.value(start.find('\n') != start.npos || start.find("\rngram") == start.npos, name_,
                    " has lines that end in CR alone, expected LF or CRLF");
  if (start.starts_with(kByteOrderMark)) unread_ = kByteOrderMark.size();
}

bool ArpaLines::advance() {
  skipped_ = 0;
  return next_filled_line();
}

bool ArpaLines::skip() {
  skipped_ += end_ - start_ + 1;
  return next_filled_line();
}

std::string_view ArpaLines::text() const {
  const char* end = end_;
  while (end != start_ && is_space(end[-1])) --end;
  return {start_, static_cast<size_t>(end - start_)};
}

bool ArpaLines::next_filled_line() {
  while (next_line()) {
    while (cursor_ != end_ && is_space(*cursor_)) ++cursor_;
    skipped_ += cursor_ - start_ + 1;
    if (skipped_ > kMaxLineBytes)
      fail("the blank lines or other text before it are longer than 1 MiB, expected an ARPA model");
    start_ = cursor_;
    if (start_ != end_) return true;
  }
  return false;
}

bool ArpaLines::next_line() {
  for (size_t searched = 0;;) {
    const char* start = buffer_.data() + unread_;
    const size_t pending = filled_ - unread_;
    const auto* end = static_cast<const char*>(std::memchr(start + searched, '\n', pending - searched));
    searched = end ? end - start : pending;
    if (searched > kMaxLineBytes) fail_at(number_ + 1, "it is longer than 1 MiB, expected an ARPA model's");
    if (end) {
      start_ = cursor_ = start;
      end_ = end;
      unread_ += searched + 1;
      ++number_;
      return true;
    }
    if (refill()) continue;
    if (pending == 0) return false;
    buffer_[filled_++] = '\n';
  }
}

bool ArpaLines::refill() {
  if (has_ended_) return false;
  if (unread_ > 0) std::memmove(buffer_.data(), buffer_.data() + unread_, filled_ - unread_);
  filled_ -= std::exchange(unread_, 0);
  buffer_.resize(std::max(buffer_.size(), filled_ + kChunkBytes + kPadding));
  size_t count = 0;
  try {
    count = source_(buffer_.data() + filled_, kChunkBytes);
  } catch (const ValueError& error) {
    fail_at(number_ + 1, error.what());
  }
  kModelCheck.value(count <= kChunkBytes, "the source gave ", count, " bytes, expected at most ",
                    kChunkBytes);
  filled_ += count;
  has_ended_ = count == 0;
  return !has_ended_;
}

}  // namespace seqkern::beam
