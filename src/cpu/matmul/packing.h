// Lays blocks of the operands out as the microkernels read them. Everything past an operand's depth, and past
// the right one's lines, becomes zero.
#pragma once

#include "cpu/matmul/encodings.h"
#include "cpu/matmul/operand.h"
#include "cpu/matmul/shapes.h"

namespace seqkern::cpu::SEQKERN_ISA {

#ifdef SEQKERN_SIMD_AMX
inline constexpr int kPanelVectors = 2;
#else
inline constexpr int kPanelVectors = kMicroVectors;
#endif

// A matrix of (word, line) that is cut into panels of a microkernel's width.
template <class Word>
struct Panels {
  static constexpr int64_t kWidth = kPanelVectors * kLanes<Word>;

  Matrix<Word> first;
  int64_t panel_stride = kWidth;  // The default makes it a plain matrix.

  Matrix<Word> at(int64_t word, int64_t line) const {
    const auto index = static_cast<uint64_t>(line);
    return {first[word] + index / kWidth * panel_stride + index % kWidth, first.pitch};
  }
  Panels from(int64_t word) const { return {first.from(word), panel_stride}; }
};

template <class Encoding>
class Packer {
  using Word = typename Encoding::Word;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;
  static constexpr int64_t kStagedWords = 256;

 public:
  // Whether the microkernels could read the operand's elements as they are.
  static bool is_encoded(const Operand& operand) {
    return kPack == 1 && operand.element_size == sizeof(Word);
  }

  // Whether its lines lie in memory as so many words each.
  static bool lies_as_words(const Operand& operand, int64_t words) {
    return operand.element_size * kPack == sizeof(Word) && operand.depth_stride == 1 &&
           operand.depth == words * kPack && operand.line_stride % kPack == 0 &&
           reinterpret_cast<uintptr_t>(operand.data) % sizeof(Word) == 0;
  }

  static Matrix<Word> lines_of(const Operand& operand) {
    return {words_of(operand), operand.line_stride / kPack};
  }

  static Word* words_of(const Operand& operand) {
    return const_cast<Word*>(reinterpret_cast<const Word*>(operand.data));
  }

  // Converts a floating operand without gaps as one long line, so that it keeps its strides. A vector of
  // zeros follows it.
  static void convert_dense(const Operand& source, Word* target) {
    Encoding::with_type(source.dtype, [&]<class Stored>(Stored) {
      const auto* first = reinterpret_cast<const Stored*>(source.data);
      const int64_t count = source.lines * source.depth;
      int64_t index = 0;
#pragma GCC unroll 4
      for (; index + kWidth <= count; index += kWidth) store(target + index, Encoding::along(first + index));
      if (index < count) {
        Staged<Stored> staged;
        read_partial(first + index, 1, count - index, staged);
        store(target + index, Encoding::along(staged));
      }
      store(target + count, Vec<Word>{});
    });
  }

  // To (line, word). The target needs room for whole vectors of both.
  static void pack_left(const Operand& source, int64_t words, Matrix<Word> target) {
    if (source.line_stride != 1 || source.depth_stride == 1)
      return read_along(source, source.lines, words, target);
    if (is_in_squares(source, words)) {
      return transpose(Matrix<Word>{words_of(source), source.depth_stride}, words, source.lines, target);
    }
    alignas(kCacheLine) Word memory[kWidth * kStagedWords];
    const Matrix<Word> staged{memory, round_up(lesser(source.lines, kStagedWords), kWidth)};
    for (int64_t line = 0; line < source.lines; line += kStagedWords) {
      const Range lines{line, lesser(line + kStagedWords, source.lines)};
      for (int64_t word = 0; word < words; word += kWidth) {
        read_across(source.slice(lines, depth_of(source, word, kWidth)), kWidth, {staged});
        transpose(staged, kWidth, lines.size(), target.from(line, word));
      }
    }
  }

  // To (word, line), with the same need for room.
  static void pack_right(const Operand& source, int64_t words, Panels<Word> target) {
    if (source.depth_stride != 1 || source.line_stride == 1) return read_across(source, words, target);
    alignas(kCacheLine) Word memory[kWidth * kStagedWords];
    const Matrix<Word> staged{memory, round_up(lesser(words, kStagedWords), kWidth)};
    for (int64_t line = 0; line < source.lines; line += kWidth) {
      const Operand lines = source.slice({line, lesser(line + kWidth, source.lines)}, {0, source.depth});
      if (lies_as_words(lines, words) && lines.lines == kWidth && words % kWidth == 0) {
        transpose(lines_of(lines), kWidth, words, target.at(0, line));
        continue;
      }
      for (int64_t word = 0; word < words; word += kStagedWords) {
        const int64_t count = lesser(words - word, kStagedWords);
        read_along(lines.slice({0, lines.lines}, depth_of(source, word, count)), kWidth, count, staged);
        transpose(staged, kWidth, count, target.at(word, line));
      }
    }
  }

 private:
  static bool is_in_squares(const Operand& source, int64_t words) {
    return is_encoded(source) && source.lines % kWidth == 0 && words == source.depth && words % kWidth == 0;
  }

  static Range depth_of(const Operand& source, int64_t word, int64_t words) {
    return {lesser(word * kPack, source.depth), lesser((word + words) * kPack, source.depth)};
  }

  [[gnu::noinline]] static void read_along(const Operand& source, int64_t lines, int64_t words,
                                           Matrix<Word> target) {
    Encoding::with_type(source.dtype, [&]<class Stored>(Stored) {
      const Reader<Encoding, Stored> reader(source);
      const int64_t whole_words = reader.whole_words();
      for (int64_t line = 0; line < lines; ++line) {
        const int64_t whole = line < source.lines ? whole_words : 0;
        const Stored* first = reader.at(line < source.lines ? line : 0, 0);
        Word* row = target[line];
        int64_t word = 0;
#pragma GCC unroll 4
        for (; word < whole; word += kWidth) store(row + word, Encoding::along(first + word * kPack));
        for (; word < words; word += kWidth) store(row + word, reader.along_edge(line, word));
      }
    });
  }

  [[gnu::noinline]] static void read_across(const Operand& source, int64_t words, Panels<Word> target) {
    Encoding::with_type(source.dtype, [&, target]<class Stored>(Stored) {
      constexpr int64_t kPanel = Panels<Word>::kWidth;
      // Several rows at once, as stores that all go to different panels would each wait for their line.
      constexpr int64_t kRun = 8 / kPack;
      const Reader<Encoding, Stored> reader(source);
      const int64_t stride = source.depth_stride;
      const int64_t whole_words = source.depth / kPack;
      const int64_t whole_lines = reader.whole_lines();
      const int64_t paneled = round_down(whole_lines, kPanel);
      for (int64_t first = 0; first < whole_words; first += kRun) {
        const int64_t count = lesser(whole_words - first, kRun);
        for (int64_t line = 0; line < paneled; line += kPanel) {
          const Stored* from = reader.at(line, first);
          Word* to = target.at(first, line).data;
          for (int64_t word = 0; word < count; ++word, from += kPack * stride, to += target.first.pitch) {
            unroll<kPanelVectors>([&](int vector) {
              store(to + vector * kWidth, Encoding::across(from + vector * kWidth, stride));
            });
          }
        }
      }
      for (int64_t word = paneled < source.lines ? 0 : whole_words; word < words; ++word) {
        int64_t line = word < whole_words ? paneled : 0;
        for (; word < whole_words && line < whole_lines; line += kWidth) {
          store(target.at(word, line).data, Encoding::across(reader.at(line, word), stride));
        }
        for (; line < source.lines; line += kWidth)
          store(target.at(word, line).data, reader.across_edge(line, word));
      }
    });
  }
};

// Gives a packed left operand the scales that go by k, if there are any.
template <class Encoding>
void scale_depth(const MatmulProblem& problem, Range depth, int64_t rows,
                 Matrix<typename Encoding::Word> left) {
  using Sum = typename Encoding::Sum;
  if constexpr (std::is_floating_point_v<Sum>) {
    if (!scales_by(problem, ScaledAxis::kK)) return;
    constexpr int64_t kStep = kLanes<Sum> * Encoding::kPack;
    for (int64_t first = 0; first < depth.size(); first += kStep) {
      Sum factors[kStep];
      for (int64_t index = 0; index < kStep; ++index) {
        const int64_t place = depth.begin + first + index;
        factors[index] = place < depth.end ? static_cast<Sum>(problem.scales.real(place)) : 0;
      }
      for (int64_t row = 0; row < rows; ++row) {
        auto* words = &left(row, first / Encoding::kPack);
        store(words, Encoding::scaled(load(words), factors));
      }
    }
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
