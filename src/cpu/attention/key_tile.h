// Fetches a tile of keys or values and packs it.
#pragma once

#include "cpu/attention/row_addresses.h"
#include "cpu/attention/staircase.h"
#include "cpu/attention/tile_walk.h"
#include "cpu/simd/bytes.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class KeyTile {
  using Real = typename Tiles::Real;
  using Word = typename Tiles::Word;
  static constexpr int64_t kPack = Tiles::kPack;
  static constexpr bool kIsAmx = Tiles::kStep > kPack;
  // Of rows that are read in place.
  static constexpr int64_t kAlignment = kIsAmx ? kCacheLine : sizeof(Word);

 public:
  // `stream` chooses the keys or the values. `is_weighted` says whether add_weighted will be called.
  KeyTile(const AttentionInputs& inputs, Stream stream, bool is_weighted, Prefetcher& ahead,
          WorkspaceCarver& carver)
      : inputs_(inputs),
        source_(stream == kKeyStream ? inputs.k : inputs.v),
        ahead_(ahead),
        stream_(stream),
        is_weighted_(is_weighted),
        channels_(stream == kKeyStream ? inputs.head_dim : inputs.value_dim),
        packed_(take_staggered<Word>(carver, Tiles::kTileKeys, channels_.words)),
        transposed_(Tiles::take_left_scratch(carver, Tiles::kTileKeys, is_weighted ? channels_.count : 0)),
        pending_scales_(carver.take<Real>(defers_scales() ? Tiles::kTileKeys : 0)) {}

  // Keys outside the list's band are not read, and count as zero.
  void load(const TileWalk<Tiles>& walk) {
    const KeyList& list = walk.list();
    keys_ = walk.keys();
    const Range band{list.first_shift, list.key_count};
    expect(list, band.intersect(walk.next_keys()));
    list_ = &list;
    is_scattered_ = list.store.end_of_run(keys_.begin) < keys_.end;
    if (!band.contains(keys_) || list.tokens || (is_scattered_ && !can_use_pages())) return pack();
    rows_ = in_place(keys_.begin);
    if (!is_usable_in_place(rows_.data, walk.panels())) pack();
  }

  // Prefetches up to a tile of keys in the band, during the products that follow.
  void expect(const KeyList& list, Range next) {
    if (next.empty()) return;
    if (const void* first_row = start_of_run(list, next))
      return ahead_.follow(stream_, source_, first_row, next.size(), channels_.count);
    list.for_each_run(
        next, [&](Range run, KeyPlace place) { next_rows_.set(run, list.row_in(source_, place), pitch()); });
    ahead_.follow_listed(stream_, source_, next_rows_.data(), next.size(), channels_.count);
  }

  // Zeroes the wild rows that the mask and the bias hide from all queries of the walk.
  void clear_spoiled(const TileWalk<Tiles>& walk) {
    if (!walk.may_hide() && !inputs_.distance_bias) return;
    const auto pack_if_in_place = [&] {
      if (rows_.data != packed_.data) pack();
    };
    if (is_scattered_ || channels_.count != channels_.padded) pack_if_in_place();
    if (!is_wild(rows_, keys_.size())) return;
    pack_if_in_place();
    for (int64_t key = keys_.begin; key < keys_.end; ++key) {
      if (is_wild(rows_from(key), 1) && !is_seen(walk, key))
        fill(rows_from(key).data, channels_.words, Word{});
    }
  }

  // An 8-bit key is exact in bf16, but not once it is scaled. So pairs leave its scale to its products.
  bool defers_scales() const { return kPack > 1 && stream_ == kKeyStream && inputs_.has_8_bit_keys(); }
  Real pending_scale(int64_t key) const { return pending_scales_[key - keys_.begin]; }

  // Call after load, before add_weighted.
  void prepare_weighting() {
    if (!is_scattered_) {
      by_channel_ = Tiles::transpose_as_left(rows_, keys_.size(), channels_.count, transposed_);
      return;
    }
    by_channel_ = {transposed_.data, transposed_.pitch};
    for_each_part(keys_, [&](Range part, Matrix<Word> rows) {
      const auto target = by_channel_.from(0, (part.begin - keys_.begin) / kPack);
      Tiles::transpose_as_left(rows, part.size(), channels_.count, {target.data, target.pitch});
    });
  }

  // The packed rows from `key` to the next multiple of kKeyStep at least, and the words in each.
  Matrix<Word> rows_from(int64_t key) const {
    return is_scattered_ ? in_place(key) : rows_.from(key - keys_.begin);
  }
  int64_t depth() const { return channels_.depth; }

  // As `dot` with kAssign, but each sum in the order of dot_with_keys, which has channels for lanes.
  void dot_as_decoding(const Staircase<Tiles>& stairs, Matrix<Real> columns, Matrix<Real> result) const {
    constexpr int kWidth = kLanes<Real>;
    for (int64_t key = 0; key < stairs.keys().size(); ++key) {
      const Real* row = rows_from(stairs.keys().begin + key).data;
      for (int64_t lane = 0; lane < stairs.width(); lane += kWidth) {
        Vec<Real> sums[kWidth] = {};
        for (int64_t first = 0; first < channels_.count; first += kWidth) {
          unroll<kWidth>([&](int part) {
            if (first + part >= channels_.count) return;
            sums[part] = multiply_add(SEQKERN_ISA::load(&columns(first + part, lane)),
                                      splat(row[first + part]), sums[part]);
          });
        }
        for (int run = kWidth / 2; run > 0; run /= 2) {
          for (int part = 0; part < run; ++part) sums[part] += sums[part + run];
        }
        store(&result(key, lane), sums[0]);
      }
    }
  }

  // result[key][lane] (+)= the dot product of the key's row and column `lane`, or zero beside the stairs.
  void dot(const Staircase<Tiles>& stairs, Matrix<Word> columns, Matrix<Real> result, Update update) const {
    const int64_t first = stairs.keys().begin;
    for (const Stair& stair : stairs) {
      const Range keys = stair.keys;
      const Range lanes = stair.lanes;
      for_each_part({first + keys.begin, first + keys.end}, [&](Range part, Matrix<Word> rows) {
        Tiles::multiply(rows, columns.from(0, lanes.begin), result.from(part.begin - first, lanes.begin),
                        {part.size(), lanes.size(), depth()}, update, ahead_);
      });
      if (lanes.size() == stairs.width()) continue;
      clear(result.from(keys.begin), keys.size(), lanes.begin);
      clear(result.from(keys.begin, lanes.end), keys.size(), stairs.width() - lanes.end);
    }
  }

  // sums[channel][lane] += the sum over the keys of their rows times weights[key][lane].
  void add_weighted(const Staircase<Tiles>& stairs, Matrix<Word> weights, Matrix<Real> sums) const {
    const int64_t first_row = stairs.keys().begin - keys_.begin;
    for (const auto [keys, lanes] : stairs) {
      Tiles::multiply(by_channel_.from(0, (first_row + keys.begin) / kPack),
                      weights.from(keys.begin / kPack, lanes.begin), sums.from(0, lanes.begin),
                      {channels_.count, lanes.size(), keys.size() / kPack}, Update::kAdd, ahead_);
    }
  }

 private:
  int64_t pitch() const { return source_.token_stride * source_.element_size; }

  Matrix<Word> in_place(int64_t key) const {
    const void* row = list_->row_in(source_, list_->store.place(list_->sequence, list_->origin, key));
    return {static_cast<Word*>(const_cast<void*>(row)), source_.token_stride / kPack};
  }

  // Cutting a sum over the keys at a page's end would change its bits. Pairs copy those rows anyway.
  bool can_use_pages() const {
    return (kPack > 1 || !is_weighted_) && inputs_.store.page_size % kKeyStep<Tiles> == 0 &&
           source_.batch_stride * source_.element_size % kAlignment == 0;
  }

  // Calls body(part, its packed rows) for each part of these keys whose rows are evenly spaced.
  template <class Body>
  SEQKERN_HOST_INLINE void for_each_part(Range keys, Body body) const {
    for (int64_t first = keys.begin, end = 0; first < keys.end; first = end) {
      end = is_scattered_ ? lesser(inputs_.store.end_of_run(first), keys.end) : keys.end;
      body(Range{first, end}, rows_from(first));
    }
  }

  // Null unless these keys are one run.
  const void* start_of_run(const KeyList& list, Range keys) const {
    if (list.tokens || list.store.end_of_run(keys.begin) < keys.end) return nullptr;
    return list.row_in(source_, list.store.place(list.sequence, list.origin, keys.begin));
  }

  void pack() {
    const KeyList& list = *list_;
    is_scattered_ = false;
    rows_ = packed_;
    if (defers_scales()) fill(pending_scales_, keys_.size(), Real{});
    const Range read = keys_.intersect({list.first_shift, list.key_count});
    list.for_each_run(read, [&](Range run, KeyPlace place) {
      const Range keys{read.begin + run.begin, read.begin + run.end};
      if constexpr (std::is_same_v<Real, float>) {
        if (inputs_.has_8_bit_keys())
          return with_byte_type(source_.dtype,
                                [&]<class Byte>(Byte) { pack_bytes<Byte>(list, keys, place); });
      }
      for (int64_t key = keys.begin; key < keys.end; ++key, ++place.token)
        Tiles::pack_row(source_, list.row_in(source_, place), channels_.count, rows_from(key).data,
                        channels_.words);
    });
    for (int64_t key = keys_.begin; key < keys_.end; ++key) {
      if (key < read.begin || key >= read.end) fill(rows_from(key).data, channels_.words, Word{});
    }
  }

  template <class Byte>
  [[gnu::flatten, gnu::noinline]] void pack_bytes(const KeyList& list, Range run, KeyPlace place) const {
    const RowScales& scales = stream_ == kKeyStream ? inputs_.k_scale : inputs_.v_scale;
    const int64_t stride = source_.channel_stride;
    const Real unit = unit_of_bytes(source_.dtype);
    const Channels<Tiles> channels = channels_;  // A copy, which the stores below cannot change.
    for (int64_t key = run.begin; key < run.end; ++key, ++place.token) {
      const Real scale = scales.at(place, list.head);
      if (defers_scales()) pending_scales_[key - keys_.begin] = scale;
      const Real factor = defers_scales() ? 1 : scale;
      const auto* source = static_cast<const Byte*>(list.row_in(source_, place));
      Word* target = rows_from(key).data;
      for (int64_t word = 0; word < channels.words; word += kLanes<Word>) {
        Vec<Real> numbers[kPack];
        unroll<kPack>([&](int part) {
          const int64_t channel = word * kPack + part * kLanes<Real>;
          numbers[part] =
              load_as<Real>(source + channel * stride, stride, channels.count - channel) * unit * factor;
        });
        store(target + word, Tiles::pack_along_row(numbers));
      }
    }
  }

  bool is_seen(const TileWalk<Tiles>& walk, int64_t key) const {
    const Sequence& sequence = walk.sequence();
    const Range queries = sequence.queries_of_any({key, key + 1}, sequence.q_len).intersect(walk.queries());
    if (inputs_.mask && !blocks_show_key(inputs_, sequence.index, walk.list().head, queries, key))
      return false;
    if (!inputs_.distance_bias) return true;
    for (int64_t head = walk.heads().begin; head < walk.heads().end; ++head) {
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        if (modifiers_show(inputs_, sequence, head, query, key)) return true;
      }
    }
    return false;
  }

  // The lower half of an f64 may seem wild too, which is only slower.
  bool is_wild(Matrix<Word> rows, int64_t count) const {
    const WildBits wild_bits(kPack > 1 ? DType::kBF16 : DType::kF32);
    U32 wild{};
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t word = 0; word < channels_.words; word += kLanes<Word>)
        wild |= wild_bits(bits_as<U32>(SEQKERN_ISA::load(&rows(row, word))));
    }
    return any(wild != 0);
  }

  // And a few rows at a time, which AMX does not do.
  bool is_read_once(int64_t panels) const {
    if (kIsAmx) return false;
    return is_weighted_ ? kPack > 1 && stream_ == kValueStream : panels == 1;
  }

  bool is_usable_in_place(const void* first_row, int64_t panels) const {
    if (source_.element_size * kPack != sizeof(Word) || source_.channel_stride != 1) return false;
    // Rows that lie further apart crowd into a few cache sets, and are faster when copied.
    if (pitch() <= 0 || (pitch() > 512 && !is_read_once(panels))) return false;
    // Pairs are read in whole vectors.
    return kPack == 1 || (channels_.count == channels_.padded && pitch() % kAlignment == 0 &&
                          reinterpret_cast<uintptr_t>(first_row) % kAlignment == 0);
  }

  const AttentionInputs& inputs_;
  const ConstHeadsView& source_;
  Prefetcher& ahead_;
  Stream stream_;
  bool is_weighted_;
  bool is_scattered_ = false;  // The rows are read in their pages, of which rows_ is the first.
  Channels<Tiles> channels_;
  const KeyList* list_ = nullptr;
  Range keys_;
  Matrix<Word> rows_;  // The tensor itself, which is only read, or packed_.
  Matrix<Word> packed_;
  Matrix<Word> transposed_;
  Real* pending_scales_;
  typename Tiles::Left by_channel_;
  RowAddresses<Tiles::kTileKeys> next_rows_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
