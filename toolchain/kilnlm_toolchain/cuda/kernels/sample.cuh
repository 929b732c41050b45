// Sampling, so that a run of sampled tokens takes one call. A block takes one row's logits.
//
// It turns a draw into the same token as `kilnlm_runtime.sampling`. Nothing is sorted: top-k, top-p and the
// draw each bisect for a threshold on the weights, and skip the groups of tokens that lie wholly below it.
//
// logits: float[rows][VOCAB], which become the weights; then int[rows][VOCAB] for counting the history.
// Shared memory: Choice::Shared
#pragma once
#include "state.cuh"

// As abi.SamplingField. After it come a draw for each step, the history's tokens, and (token, float) biases.
struct SamplingRecord {
  float temperature, top_p, min_p, repetition, presence, frequency;
  int top_k, prompt, history, biases;
};
static_assert(sizeof(SamplingRecord) == 4 * SAMPLING_FIELDS);

struct Choice {
  static constexpr int GROUP = 128, GROUPS = ceil_div(VOCAB, GROUP), CREW = SAMPLE_THREADS / 32;
  static constexpr float LIGHTEST = 1e-30f;  // a weight below this counts as none. The heaviest is 1.

  struct Shared {
    u64 best;
    float of_warp[CREW], heaviest[GROUPS], sums[GROUPS];
  };

  const SamplingRecord& record;
  float* values;

  // `chosen(i)` is the ith token of this call.
  template <class Chosen> INLINE void penalise(int* counts, int steps, int step, Chosen chosen) const {
    const int* history = (const int*)(&record + 1) + steps;
    auto for_each_token = [&](auto use) {
      for (int i = threadIdx.x; record.history > 0 && i < record.history + step; i += SAMPLE_THREADS)
        use(i, in_range(i < record.history ? history[i] : chosen(i - record.history)));
      __syncthreads();
    };
    // A count is 1 for a token that was seen, and 1 more for each time that it is in the answer.
    for_each_token([&](int, int token) { atomicExch(counts + token, 1); });
    for_each_token([&](int i, int token) { atomicAdd(counts + token, i >= record.prompt); });
    for_each_token([&](int, int token) {
      int answers = atomicExch(counts + token, 0) - 1;
      if (answers < 0) return;
      float x = values[token];
      x = x > 0 ? x / record.repetition : x * record.repetition;
      values[token] = x - answers * record.frequency - (answers ? record.presence : 0);
    });
    const int* biases = history + record.history;
    for (int i = threadIdx.x; i < record.biases; i += SAMPLE_THREADS)
      values[in_range(biases[2 * i])] += __int_as_float(biases[2 * i + 1]);
    __syncthreads();
  }

  INLINE int greedy() const {
    u64 key = 0;
    if (threadIdx.x == 0) room().best = 0;
    _Pragma("unroll 8") for (int token = threadIdx.x; token < VOCAB; token += SAMPLE_THREADS)
      key = larger(key, winner_key(values[token], token));
    key = lanes_winner<1, 32>(key);
    __syncthreads();
    if (lane() == 0) atomicMax(&room().best, key);
    __syncthreads();
    return winner_token(room().best);
  }

  INLINE void weigh(int best) const {
    float largest = values[best], slope = 1 / record.temperature;
    __syncthreads();
    _Pragma("unroll 4") for (int group = warp(); group < GROUPS; group += CREW) {
      float heaviest = 0;
      UNROLL for (int n = 0, token = group * GROUP + lane(); n < GROUP / 32; n++, token += 32)
        if (token < VOCAB) heaviest = fmaxf(heaviest, values[token] = expf((values[token] - largest) * slope));
      heaviest = lanes_max<32>(heaviest);
      if (lane() == 0) room().heaviest[group] = heaviest;
    }
    __syncthreads();
  }

  INLINE int draw(float draw) const {
    float before_min_p = record.top_k > 0 ? fmaxf(LIGHTEST, threshold(record.top_k, true)) : LIGHTEST;
    float floor = fmaxf(before_min_p, record.min_p), target = draw * sum_from(floor);
    if (!(record.top_p < 1 || (record.min_p > 0 && record.top_k > 0))) return locate(floor, 1, target);

    // The draw goes by rank, and not by token.
    float needed = fmaxf(record.top_p * sum_from(before_min_p), 1), last = threshold(needed, false);
    if (last >= floor) {  // top-p cuts before min-p does, perhaps among equal weights
      float above = sum_above(last), equals = (int)((needed - above) / last * (1 - 0x1p-22f)) + 1;
      floor = last, target = draw * fminf(above + equals * last, sum_from(last));
    }
    float chosen = fmaxf(threshold(fmaxf(target, 1), false), floor);
    return locate(chosen, chosen, target - sum_above(chosen));
  }

 private:
  static INLINE Shared& room() { return *(Shared*)shared; }
  static INLINE int in_range(int token) { return max(0, min(token, VOCAB - 1)); }

  INLINE float between(int token, float floor, float ceiling) const {
    float weight = token < VOCAB ? values[token] : 0;
    return weight >= floor && weight <= ceiling ? weight : 0;
  }

  // The sum, or the count, of the weights that reach `floor`, which is above 0.
  __device__ __noinline__ float sum_from(float floor, bool counting = false) const {
    float sum = 0;
    for (int first = warp(); first < GROUPS; first += 32 * CREW) {
      int own = first + lane() * CREW;
      u32 reaching = __ballot_sync(ALL_LANES, own < GROUPS && room().heaviest[own] >= floor);
      for (; reaching; reaching &= reaching - 1) {
        UNROLL for (int n = 0; n < GROUP; n += 32) {
          float weight = between((first + (__ffs(reaching) - 1) * CREW) * GROUP + n + lane(), floor, 1);
          sum += counting ? weight > 0 : weight;
        }
      }
    }
    sum = lanes_sum<32>(sum);
    __syncthreads();
    if (lane() == 0) room().of_warp[warp()] = sum;
    __syncthreads();
    return lanes_sum<CREW>(room().of_warp[lane() % CREW]);
  }

  INLINE float sum_above(float floor) const { return sum_from(__uint_as_float(__float_as_uint(floor) + 1)); }

  // The highest floor whose `sum_from` reaches `needed`, bit by bit: floats order as their bits do.
  INLINE float threshold(float needed, bool counting) const {
    u32 bits = 0;
    NO_UNROLL for (u32 bit = 1 << 29; bit; bit >>= 1)
      if (sum_from(__uint_as_float(bits | bit), counting) >= needed) bits |= bit;
    return __uint_as_float(bits);
  }

  // Among the weights from `floor` to `ceiling`, the token at which their running sum passes `target`.
  INLINE int locate(float floor, float ceiling, float target) const {
    _Pragma("unroll 4") for (int group = warp(); group < GROUPS; group += CREW) {
      float sum = 0;
      UNROLL for (int n = 0; n < GROUP; n += 32)
        if (room().heaviest[group] >= floor) sum += between(group * GROUP + n + lane(), floor, ceiling);
      sum = lanes_sum<32>(sum);
      if (lane() == 0) room().sums[group] = sum;
    }
    __syncthreads();
    if (warp() > 0) return 0;
    float left = fmaxf(target, 0);
    int first = GROUP * pass(GROUPS, left, [&](int group) { return room().sums[group]; });
    return first + pass(GROUP, left, [&](int n) { return between(first + n, floor, ceiling); });
  }

  // One warp finds the share in which `left` runs out, and leaves in it how far into that share it reaches.
  // The last share takes what rounding leaves over.
  template <class Share> static INLINE int pass(int count, float& left, Share share) {
    int found = 0;
    float rest = left;
    NO_UNROLL for (int first = 0; first < count && rest >= 0; first += 32) {
      float own = first + lane() < count ? share(first + lane()) : 0, through = own;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane() >= step) through += earlier;
      }
      float before = __shfl_up_sync(ALL_LANES, through, 1), at = lane() ? rest - before : rest;
      if (u32 reached = __ballot_sync(ALL_LANES, own > 0 && at >= 0))
        found = first + 31 - __clz(reached), left = __shfl_sync(ALL_LANES, at, 31 - __clz(reached));
      rest -= __shfl_sync(ALL_LANES, through, 31);
    }
    return found;
  }
};

// Leaves the row's choice where the argmax would be, and the barrier ready for the next step's dispatch.
INLINE void sample_row(u8* state, float* logits, const int* records, int record_words, int steps, int step) {
  Memory memory{nullptr, state};
  if (memory.control().steps_taken <= step) return;
  int row = blockIdx.x;
  const int* record = records + row * record_words;
  Choice choice{*(const SamplingRecord*)record, logits + (u64)row * VOCAB};
  choice.penalise((int*)logits + (u64)(gridDim.x + row) * VOCAB, steps, step,
                  [&](int earlier) { return winner_token(memory.winners(earlier)[row]); });
  int token = choice.greedy();
  if (token >= 0 && choice.record.temperature >= COLDEST) {
    choice.weigh(token);
    token = choice.draw(__int_as_float(record[SAMPLING_FIELDS + step]));
  }
  if (threadIdx.x > 0) return;
  memory.winners(step)[row] = winner_key(token < 0 ? minus_infinity() : 0, token);
  memory.control().arrivals = 0;
}
