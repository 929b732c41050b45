// How a warp unpacks each weight format. `formats.py` packs them.
//
// A matrix is cut into tiles of 16 rows, and a tile into spans of 64 columns, padded with zeros. Spans
// lie one after another, and each holds its own scales. Lane 4g + t of a warp gets 16 pairs of weights:
//
//     pair 8h + 4f + 2j + r  =  row g + 8r,  columns 32h + 8t + 4f + 2j and the next
//
// So pairs 4i to 4i + 3 are an A operand of mma.m16n8k16, and a lane's B operands for half h are eight
// neighbouring activations. `unpack` gives 16-bit pairs for the tensor cores, or exact Float2 pairs.
#pragma once
#include "primitives.cuh"

constexpr int TILE = 16, SPAN = 64, PAIRS = 16, QUADS = SPAN / 4;

INLINE int lane_row() { return lane() / 4; }
INLINE int lane_quarter() { return lane() % 4; }
INLINE int pair_row(int pair) { return lane_row() + pair % 2 * 8; }
INLINE int pair_column(int pair) { return pair / 8 * 32 + lane_quarter() * 8 + pair % 8 / 2 * 2; }

// Word `index` of a lane, where every lane has WORDS words, stored as [WORDS / 4][lane][4].
INLINE u32 lane_word(const u8* plane, int index) {
  uint4 words = item<uint4>(plane, index / 4 * 32 + lane());
  return index % 4 == 0 ? words.x : index % 4 == 1 ? words.y : index % 4 == 2 ? words.z : words.w;
}

// ---- Floats: a lane's words are its pairs, in order

struct F32 {
  static constexpr int BYTES = 4096;
  static INLINE void unpack(const u8* span, Float2 (&w)[PAIRS]) {
    UNROLL for (int p = 0; p < PAIRS; p++)
      w[p] = {__uint_as_float(lane_word(span, 2 * p)), __uint_as_float(lane_word(span, 2 * p + 1))};
  }
};

struct F16 {
  static constexpr int BYTES = 2048;
  template <class Pair> static INLINE void unpack(const u8* span, Pair (&w)[PAIRS]) {
    UNROLL for (int p = 0; p < PAIRS; p++) w[p] = Pair::of(lane_word(span, p));
  }
};

struct BF16 {
  static constexpr int BYTES = 2048;
  static INLINE void unpack(const u8* span, Brain2 (&w)[PAIRS]) {
    UNROLL for (int p = 0; p < PAIRS; p++) w[p] = {lane_word(span, p)};
  }
  static INLINE void unpack(const u8* span, Float2 (&w)[PAIRS]) {
    UNROLL for (int p = 0; p < PAIRS; p++) w[p] = Brain2{lane_word(span, p)}.widened();
  }
};

// ---- Integer codes. Pair j of a word is its bytes j and j + 2. Under the right exponent, they are halves.

constexpr u32 HALF_1024 = 0x64006400, HALF_64 = 0x54005400, BOTH = 0x00010001;

// Bytes j and j + 2 of `word`, less ZERO.
template <int ZERO> INLINE Half2 byte_pair(u32 word, int j) {
  return Half2{__byte_perm(word, HALF_1024, j ? 0x5351 : 0x5250)} - Half2{HALF_1024 + ZERO * BOTH};
}

// `pair` gives two codes, less ZERO. `raw` gives them as subnormal halves, which `unit` times are the codes.

// Words [h][f][r] of bytes.
struct ByteCodes {
  static constexpr int BYTES = 1024, ZERO = 128;
  static INLINE float unit(int) { return 0x1p24f; }
  static INLINE Half2 raw(const u8* span, int h, int f, int j, int r) {
    return {__byte_perm(lane_word(span, 4 * h + 2 * f + r), 0, j ? 0x4341 : 0x4240)};
  }
  static INLINE Half2 pair(const u8* span, int h, int f, int j, int r) {
    return byte_pair<ZERO>(lane_word(span, 4 * h + 2 * f + r), j);
  }
};

// Words [f][r] with nibble h in each byte. Then [lane][BITS - 4] words with the upper bits: field
// 4h + 2f + r of a byte, counted on through the second word.
template <int BITS, int ZERO_CODE> struct NibbleCodes {
  static constexpr int UPPER = BITS - 4, BYTES = 512 + 128 * UPPER, ZERO = ZERO_CODE;
  static INLINE float unit(int h) { return h ? 0x1p20f : 0x1p24f; }  // the upper nibble stays where it is
  static INLINE Half2 raw(const u8* span, int h, int f, int j, int r, u32 exponent = 0) {
    u32 bits = mask_or(lane_word(span, 2 * f + r) >> 8 * j, 15 * BOTH << 4 * h, exponent);
    if constexpr (UPPER > 0) {
      int field = (4 * h + 2 * f + r) * UPPER, from = field % 8 + 8 * j, to = 4 + 4 * h;
      u32 word = item<u32>(span + 512, lane() * UPPER + field / 8);
      u32 moved = from > to ? word >> (from - to) : word << (to - from);
      bits = mask_or(moved, ((1 << UPPER) - 1) * BOTH << to, bits);
    }
    return {bits};
  }
  static INLINE Half2 pair(const u8* span, int h, int f, int j, int r) {
    u32 exponent = h ? HALF_64 : HALF_1024;
    return raw(span, h, f, j, r, exponent) - Half2{exponent + (ZERO * BOTH << 4 * h)};
  }
};

// ---- Scales, as [g][r] records. `exact` gives the scale and the offset of a row's nth GROUP columns.

// Two halves: a scale for each h.
struct BlockScales {
  static constexpr int BYTES = 64, GROUP = 32;
  static INLINE Float2 exact(const u8* scales, int n, int r) {
    uint2 rows = item<uint2>(scales, lane_row());
    Float2 both = Float2::of(r ? rows.y : rows.x);
    return {n ? both.high : both.low, 0};
  }
  template <class Pair> static INLINE Pair apply(const u8* scales, Pair code, int h, int r) {
    uint2 rows = item<uint2>(scales, lane_row());
    Pair both = Pair::of(r ? rows.y : rows.x);
    return code * (h ? both.both_high() : both.both_low());
  }
};

// The halves d and -dmin, then the bytes scale[2] and min[2].
struct ScalesAndMins {
  static constexpr int BYTES = 128, GROUP = 32;
  template <class Pair = Float2> static INLINE Pair exact(const u8* scales, int n, int r) {
    uint4 rows = item<uint4>(scales, lane_row());
    return Pair::of(r ? rows.z : rows.x) * Pair::of(byte_pair<0>(r ? rows.w : rows.y, n).bits);
  }
  template <class Pair> static INLINE Pair apply(const u8* scales, Pair code, int h, int r) {
    Pair both = exact<Pair>(scales, h, r);
    return code.times_plus(both.both_low(), both.both_high());
  }
};

// Four bytes, each 128 plus the scale of 16 columns. After all of those, the half d of each row.
struct SixteenthScales {
  static constexpr int BYTES = 96, GROUP = 16;
  static INLINE Float2 exact(const u8* scales, int n, int r) {
    uint2 rows = item<uint2>(scales, lane_row());
    Float2 d = Float2::of(item<u32>(scales + 64, lane_row()));
    float steps = __uint_as_float(__byte_perm(r ? rows.y : rows.x, 0x4b000000, 0x7440 + n)) - (0x1p23f + 128);
    return {steps * (r ? d.high : d.low), 0};
  }
  template <class Pair> static INLINE Pair apply(const u8* scales, Pair code, int h, int r) {
    uint2 rows = item<uint2>(scales, lane_row());
    Pair d = Pair::of(item<u32>(scales + 64, lane_row()));
    Pair steps = Pair::of(byte_pair<128>(r ? rows.y : rows.x, lane_quarter() / 2).bits);
    Pair both = steps * (r ? d.both_high() : d.both_low());
    return code * (h ? both.both_high() : both.both_low());
  }
};

template <class CodeType, class ScaleType> struct Quantised {
  using Codes = CodeType;
  using Scales = ScaleType;
  static constexpr int BYTES = Codes::BYTES + Scales::BYTES;
  template <class Pair> static INLINE void unpack(const u8* span, Pair (&w)[PAIRS]) {
    UNROLL for (int p = 0; p < PAIRS; p++) {
      Pair code = Pair::of(Codes::pair(span, p / 8, p / 4 % 2, p / 2 % 2, p % 2).bits);
      w[p] = Scales::apply(span + Codes::BYTES, code, p / 8, p % 2);
    }
  }
};

template <class Format> constexpr bool has_codes = false;
template <class Codes, class Scales> constexpr bool has_codes<Quantised<Codes, Scales>> = true;

using Q8_0 = Quantised<ByteCodes, BlockScales>;
using Q4_0 = Quantised<NibbleCodes<4, 8>, BlockScales>;
using Q5_0 = Quantised<NibbleCodes<5, 16>, BlockScales>;
using Q4_K = Quantised<NibbleCodes<4, 0>, ScalesAndMins>;
using Q6_K = Quantised<NibbleCodes<6, 32>, SixteenthScales>;
