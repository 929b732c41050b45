// What the attention kernels share: the cache's layout, and a head's norm and rotation.
//
// in[0..2]: Q, K and V. in[3]: cosines, then sines. norm[0..1]: the weights of Q's and K's norms.
#pragma once
#include "state.cuh"

enum Role { QUERY, KEY, VALUE };
using Cached = either<CACHE_BYTES == 2, u16, float>;

INLINE void narrow(float x, float& to) { to = x; }
INLINE void narrow(float x, u16& to) { to = Half2::rounded(x, 0).bits; }

template <class Op> struct Heads {
  static constexpr int SIZE = Op::HEAD_SIZE, PADDED = round_up(SIZE, 16);  // the cache's padding is zero
  static constexpr int GROUP = Op::HEADS / Op::KV_HEADS, EACH = ceil_div(PADDED, 32);

  // Position 0 of one head's keys or values.
  static INLINE Cached* cache(const Memory& memory, const Record& op, int capacity, int slot, Role role, int head) {
    u64 strip = (((u64)slot * LAYERS + op.layer) * 2 + (role == VALUE)) * Op::KV_HEADS + head;
    return (Cached*)(memory.state + SCRATCH_BYTES) + strip * capacity * PADDED;
  }

  static INLINE float* input(const Memory& memory, const Record& op, Role role, int row, int head) {
    return memory.activation(op.in[role], (role == QUERY ? Op::HEADS : Op::KV_HEADS) * SIZE, row) + head * SIZE;
  }

  static INLINE float* output(const Memory& memory, const Record& op, int row, int head) {
    return memory.activation(op.out[0], Op::HEADS * SIZE, row) + head * SIZE;
  }

  static INLINE int first_seen(const Record& op, int position) {
    return op.window ? max(0, position + 1 - (int)op.window) : 0;
  }

  // A warp normalises and rotates one head. Element lane + 32n ends in out[n]. No load waits for another.
  static INLINE void prepare(const Memory& memory, const Record& op, Role role, int row, int head, float (&out)[EACH]) {
    constexpr int PAIRS = Op::ROTATED / 2;
    const float* x = input(memory, op, role, row, head);
    const float* angles = memory.activation(op.in[3], Op::ROTATED, row);
    bool normed = role == QUERY ? Op::Q_NORM : role == KEY && Op::K_NORM;
    const float* weights = memory.vector(op.norm[role == KEY]);
    float own[EACH] = {}, other[EACH] = {}, cosine[EACH], sine[EACH] = {}, squares = 0;
    UNROLL for (int n = 0, i = thread() % 32; n < EACH; n++, i += 32) {
      bool second = Op::HALVES ? i >= PAIRS : i % 2;
      int partner = Op::HALVES ? (second ? i - PAIRS : i + PAIRS) : i ^ 1;
      int pair = Op::HALVES ? (second ? partner : i) : i / 2;
      bool turns = role != VALUE && i < Op::ROTATED;
      own[n] = i < SIZE ? __ldcg(x + i) : 0;
      other[n] = turns ? __ldcg(x + partner) : 0;
      cosine[n] = turns ? __ldcg(angles + pair) : 1;
      sine[n] = (turns ? __ldcg(angles + PAIRS + pair) : 0) * (second ? 1 : -1);
      if (Op::Q_NORM || Op::K_NORM) {
        cosine[n] *= normed && i < SIZE ? weights[i] : 1;
        sine[n] *= normed && turns ? weights[partner] : 1;
      }
    }
    float scale = 1;
    if (normed) {
      UNROLL for (int n = 0; n < EACH; n++) squares += own[n] * own[n];
      scale = rsqrtf(lanes_sum<32>(squares) / SIZE + (role == QUERY ? Op::Q_EPSILON : Op::K_EPSILON));
    }
    UNROLL for (int n = 0; n < EACH; n++) out[n] = (own[n] * cosine[n] + other[n] * sine[n]) * scale;
  }

  template <int COUNT, class Element> static INLINE void store(const float (&x)[EACH], Element* to) {
    UNROLL for (int n = 0, i = thread() % 32; n < EACH; n++, i += 32)
      if (i < COUNT) narrow(x[n], to[i]);
  }
};

// Before the attention of many rows: prepares Q in place, and stores K and V. A warp takes one head.
template <class Op> INLINE void store_heads(const Memory& memory, const Record& op) {
  using H = Heads<Op>;
  int row = blockIdx.y, head = blockIdx.x * WARPS + warp();
  Role role = head < Op::HEADS ? QUERY : head < Op::HEADS + Op::KV_HEADS ? KEY : VALUE;
  if (role != QUERY) head -= Op::HEADS + (role == VALUE) * Op::KV_HEADS;
  if (role == VALUE && head >= Op::KV_HEADS) return;
  float x[H::EACH];
  H::prepare(memory, op, role, row, head, x);
  __syncwarp();
  if (role == QUERY) return H::template store<H::SIZE>(x, H::input(memory, op, role, row, head));
  Cached* strip = H::cache(memory, op, memory.control().capacity, memory.slots()[row], role, head);
  H::template store<H::PADDED>(x, strip + (u64)memory.positions()[row] * H::PADDED);
}
