// Which queries a kernel visits, and which keys for each of them.
#pragma once

#include "cpu/attention/decoding_rule.h"

namespace seqkern::cpu::SEQKERN_ISA {

// For each item, some of its tokens in rising order.
struct TokenLists {
  int64_t capacity = 0;  // No list is longer. 0 stands for no lists.
  const int64_t* tokens = nullptr;
  int64_t pitch = 0;
  const int64_t* counts = nullptr;
};

// What Longformer adds to a problem.
struct Gathering {
  TokenLists queries = {};           // Only these are computed.
  bool compact_queries = false;      // q and dq have a row for each place in the list, not for each token.
  TokenLists extra_keys = {};        // Every query sees these too, whatever the band and the mask say.
  const uint8_t* is_live = nullptr;  // [item][query]. Where it is 0 the query sees nothing.
  bool adds_to_dk = false;
  bool adds_to_dv = false;
};

// The queries of one sequence in `heads` neighbouring heads, as one list of rows. The heads of a position
// come together, so that grouped heads share each key tile and a panel still spans few positions.
struct QueryRows {
  Sequence sequence;
  int64_t first_head;
  int64_t heads;
  int64_t count;
  int64_t first_id = 0;  // Rows are numbered through all heads of the sequence.
  const int64_t* tokens = nullptr;
  bool is_compact = false;
  const uint8_t* is_live = nullptr;
};

// Up to kCapacity neighbouring rows.
template <int64_t kCapacity>
struct RowSet {
  Sequence sequence;
  int64_t count;
  int64_t first_id;
  Range heads;  // Those of the whole list.
  int64_t head[kCapacity];
  int64_t query[kCapacity];  // The position in the sequence.
  int64_t q_row[kCapacity];  // The row of q, which differs where q is compact.
  bool is_live[kCapacity];

  void assign(const QueryRows& rows, int64_t first_row) {
    sequence = rows.sequence;
    count = lesser(kCapacity, rows.count - first_row);
    first_id = rows.first_id + first_row;
    heads = {rows.first_head, rows.first_head + rows.heads};
    int64_t member = first_row % rows.heads;
    int64_t place = first_row / rows.heads;
    for (int64_t row = 0; row < count; ++row) {
      head[row] = rows.first_head + member;
      query[row] = rows.tokens ? rows.tokens[place] : place;
      q_row[row] = rows.is_compact ? place : query[row];
      is_live[row] = !rows.is_live || rows.is_live[query[row]] != 0;
      if (++member < rows.heads) continue;
      member = 0;
      ++place;
    }
    for (int64_t row = count; row < kCapacity; ++row) is_live[row] = false;
  }

  Range queries() const { return {query[0], query[count - 1] + 1}; }

  template <class View>
  auto* row_in(const View& view, int64_t row, int64_t channel = 0) const {
    return view.at(sequence.q_origin, head[row], query[row], channel);
  }

  template <class View>
  auto* row_like_q(const View& view, int64_t row) const {
    return view.at(sequence.q_origin, head[row], q_row[row]);
  }
};

// A row's sink, or -inf where it has none.
template <class Real, class Rows>
Real sink_of(const AttentionInputs& inputs, const Rows& rows, int64_t row) {
  const bool has_sink = inputs.sinks && rows.sequence.index < inputs.batch;
  return static_cast<Real>(has_sink ? inputs.sinks.real(rows.head[row]) : -__builtin_inf());
}

// Keys of one sequence and key head, numbered from 0: its own, or gathered tokens.
struct KeyList : KeyPattern {
  int64_t origin;
  int64_t head;
  const int64_t* tokens;
  int64_t length;  // With those that are hidden.
  int64_t sequence;
  const KeyStore& store;

  int64_t token(int64_t key) const { return tokens ? tokens[key] : key; }

  // Calls visit(run, its first key's place) for each run of keys whose rows lie a token stride apart. Runs
  // count from the first of `keys`, which must be in the band: no other key has had its page checked.
  template <class Visit>
  SEQKERN_HOST_INLINE void for_each_run(Range keys, Visit visit) const {
    for (int64_t first = keys.begin, end = 0; first < keys.end; first = end) {
      const int64_t first_token = token(first);
      end = tokens ? first + 1 : lesser(store.end_of_run(first_token), keys.end);
      visit(Range{first - keys.begin, end - keys.begin}, store.place(sequence, origin, first_token));
    }
  }

  const void* row_in(const ConstHeadsView& view, KeyPlace place) const {
    return view.at(place.origin, head, place.token);
  }
};

class Pattern {
 public:
  explicit Pattern(const AttentionInputs& inputs, const Gathering& gathering = {})
      : inputs_(inputs), gathering_(gathering) {}

  const Gathering& gathering() const { return gathering_; }
  int64_t kv_heads() const { return inputs_.kv_heads; }
  int64_t sequences() const { return inputs_.sequences(); }
  Sequence sequence(int64_t index) const { return inputs_.sequence(index); }

  // Whether the forward is the decoding kernel, which Longformer does not use.
  bool is_decoding() const {
    return gathering_.queries.capacity == 0 && gathering_.extra_keys.capacity == 0 && suits_decode(inputs_);
  }

  // Whether a key's other heads lie nearer than its head's later keys, as they do in a page.
  bool has_heads_side_by_side() const {
    const ConstHeadsView& k = inputs_.k;
    const int64_t onward = inputs_.store.is_paged() ? k.batch_stride : k.token_stride;
    return inputs_.kv_heads > 1 && __builtin_labs(k.head_stride) < __builtin_labs(onward);
  }

  bool serves(const Sequence& sequence) const {
    return inputs_.packing.served.contains({sequence.q_len, sequence.q_len + 1});
  }

  // Whether this is the second part of a call (by_length.h). It finds in the workspace what the first has
  // summed over its sequences, so both must keep those sums in the same place.
  bool continues() const { return inputs_.packing.served.begin > 0; }

  // Whether a sequence's keys are split by what its mask shows. With few queries that is quickly found.
  bool splits_by_mask() const { return inputs_.mask && is_decoding(); }

  // For each key head.
  int64_t rows(const Sequence& sequence) const {
    const int64_t* counts = gathering_.queries.counts;
    return serves(sequence) ? inputs_.group_size() * (counts ? counts[sequence.index] : sequence.q_len) : 0;
  }

  QueryRows rows_of(const Sequence& sequence, int64_t kv_head) const {
    const int64_t item = sequence.index;
    const int64_t heads = inputs_.group_size();
    const TokenLists& lists = gathering_.queries;
    return {.sequence = sequence,
            .first_head = kv_head * heads,
            .heads = heads,
            .count = rows(sequence),
            .first_id = kv_head * rows(sequence),
            .tokens = lists.tokens ? lists.tokens + item * lists.pitch : nullptr,
            .is_compact = gathering_.compact_queries,
            .is_live = gathering_.is_live ? gathering_.is_live + sequence.first_query : nullptr};
  }

  KeyList band_of(const Sequence& sequence, int64_t kv_head) const {
    return {sequence, sequence.k_origin, kv_head, nullptr, sequence.k_len, sequence.index, inputs_.store};
  }

  KeyList extra_keys_of(const Sequence& sequence, int64_t kv_head) const {
    const TokenLists& lists = gathering_.extra_keys;
    const int64_t count = lists.tokens ? lists.counts[sequence.index] : 0;
    return {KeyVisibility{}.pattern(sequence.index, sequence.q_len, count),
            sequence.k_origin,
            kv_head,
            lists.tokens ? lists.tokens + sequence.index * lists.pitch : nullptr,
            count,
            sequence.index,
            inputs_.store};
  }

  // The rest serves to plan a kernel, and so reads no lengths. Packed sequences count as one long one.

  bool has_even_rows() const { return !inputs_.packing && gathering_.queries.capacity == 0; }
  bool is_even() const {
    return has_even_rows() && !inputs_.visibility.kv_lengths && !inputs_.visibility.q_offsets &&
           !splits_by_mask();
  }

  // A unit is a key head of a sequence.
  int64_t units() const { return (inputs_.packing ? 1 : inputs_.batch) * inputs_.kv_heads; }
  int64_t rows_per_unit() const {
    return inputs_.group_size() *
           (gathering_.queries.capacity > 0 ? gathering_.queries.capacity : inputs_.q_len);
  }
  int64_t total_rows() const { return units() * rows_per_unit(); }

  // Whether q and the result are too large to wait in a near cache, so that prefetching them pays.
  bool has_distant_rows() const {
    constexpr int64_t kNearBytes = 2 << 20;
    return gathering_.queries.capacity == 0 &&
           total_rows() >
               kNearBytes / greater((inputs_.head_dim + inputs_.value_dim) * inputs_.q.element_size, 1);
  }

  int64_t most_tasks(int64_t rows_per_task) const {
    return units() * (ceil_div(rows_per_unit(), rows_per_task) + (inputs_.packing ? inputs_.batch : 0));
  }

  // About how many keys a query sees.
  int64_t keys_per_query() const {
    const auto reach = [&](int64_t side) {
      return side == KeyVisibility::kUnlimited ? inputs_.k_len : lesser(side, inputs_.k_len);
    };
    return lesser(inputs_.k_len, reach(inputs_.visibility.left) + reach(inputs_.visibility.right) + 1 +
                                     gathering_.extra_keys.capacity);
  }

  // The multiplications of `products` matrix products over all scores, as a measure of work.
  double operations(int products) const {
    constexpr int64_t kSoftmaxCost = 16;
    constexpr int64_t kRowCost = 32;  // Packing a query and writing its result, in keys.
    const int64_t per_score = (inputs_.head_dim + inputs_.value_dim) * products / 2 + kSoftmaxCost;
    return static_cast<double>(total_rows()) * static_cast<double>(keys_per_query() + kRowCost) *
           static_cast<double>(per_score);
  }

 private:
  const AttentionInputs& inputs_;
  Gathering gathering_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
