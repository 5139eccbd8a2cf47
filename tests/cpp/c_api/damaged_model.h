#pragma once

#include <memory>
#include <string>

#include "c_api/choices.h"
#include "seqkern/seqkern_c.h"

namespace seqkern::test {

using ModelHandle = std::shared_ptr<seqkern_ngram_model>;

inline constexpr const char* kSmallModelTokens[] = {"a", "b", "|", ""};
inline constexpr const char* kSmallModel =
    "\\data\\\nngram 1=6\nngram 2=3\nngram 3=1\n\n"
    "\\1-grams:\n-3\t<unk>\n-99\t<s>\t-0.5\n-1\t</s>\n-0.75\ta\t-0.25\n-1.5\tab\n-2\tabbabbabba\n\n"
    "\\2-grams:\n-0.5\t<s> a\t-0.125\n-0.25\ta ab\n-0.125\tab </s>\n\n"
    "\\3-grams:\n-0.0625\t<s> a ab\n\n\\end\\\n";

// Reads a text through the C interface, at most `piece` bytes at a time.
seqkern_status read_model(std::string_view text, size_t piece, ModelHandle& model);

// Damages the small model in a few places, reads it, and if it is accepted searches with it, under odd
// options and over odd logits that end at a guard page. Returns the last status.
seqkern_status try_damaged_model(Choices& choices);

}  // namespace seqkern::test
