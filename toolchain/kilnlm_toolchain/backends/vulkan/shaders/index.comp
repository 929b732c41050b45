// `Index`, in three stages: readying the heads, scoring the finished blocks, and choosing the best.
// A page holds [block][element].
#include "cache.glsl"

uint row = push.first + group.x;
Row own = control.rows[row];
uint finished = (own.position + 1) / BLOCK;

uint key_place(uint block) { return layer_place(own.slot, block * BLOCK) + block % (PAGE / BLOCK) * HEAD_ITEMS; }

#if defined STAGE_HEADS
// A workgroup takes a head. The last is the key.
void ready(Lines from, uint start, Lines table, uint turned, Floats weight, bool normed, float epsilon) {
  float squares = 0;
  for (uint i = thread; i < K_WIDTH; i += THREADS) squares += get(from, row, start + i) * get(from, row, start + i);
  float factor = normed ? rms_factor(sum_of_all(squares), K_WIDTH, epsilon) : 1;
  if (thread >= PADDED / 2) return;
  vec2 pair = vec2(0);
  for (uint i = 2 * thread; i < min(2 * thread + 2, K_WIDTH); i++) {
    uint partner = partner_of(i, turned, true);
    vec2 both = vec2(get(from, row, start + i), get(from, row, start + partner));
    if (normed) both *= factor * vec2(weight.at[i], weight.at[partner]);
    pair[i % 2] = dot(both, rotation_of(table, row, i, turned, true));
  }
  if (group.y == HEADS) pairs_at(key_place(finished - 1)).at[thread] = packed(pair);
#ifdef HAS_Q
  else put(queries, row, group.y * PADDED + 2 * thread, pair.x), put(queries, row, group.y * PADDED + 2 * thread + 1, pair.y);
#endif
}

void main() {
  if (row >= row_count()) return;
  if (group.y == HEADS && (own.position + 1) % BLOCK == 0)
    ready(k, 0, k_rotation, K_ROTATION_WIDTH, k_norm_weight, true, K_NORM_EPSILON);
  if (group.y == HEADS || finished <= COUNT) return;
#if defined HAS_Q && defined HAS_Q_NORM
  ready(q, group.y * K_WIDTH, rotation, ROTATION_WIDTH, q_norm_weight, true, Q_NORM_EPSILON);
#elif defined HAS_Q
  ready(q, group.y * K_WIDTH, rotation, ROTATION_WIDTH, k_norm_weight, false, 0);
#endif
}

#elif defined STAGE_SCORES
void main() {
  if (row >= row_count() || finished <= COUNT) return;
  Quads heads = Quads(line(queries, row));
  for (uint block = group.y * THREADS + thread; block < finished; block += gl_NumWorkGroups.y * THREADS) {
    float products[HEADS], score = 0;
    UNROLL for (uint head = 0; head < HEADS; head++) products[head] = 0;
    for (uint eight = 0, place = key_place(block); eight < PADDED / 8; eight++) {
      vec4 low, high;
      load_eight(place, eight, low, high);
      UNROLL for (uint head = 0; head < HEADS; head++)
        products[head] += dot(low, heads.at[head * PADDED / 4 + 2 * eight]) + dot(high, heads.at[head * PADDED / 4 + 2 * eight + 1]);
    }
    UNROLL for (uint head = 0; head < HEADS; head++) score += products[head] > 0 ? products[head] : 0;
    put(scores, group.x, block, score);
  }
}

#else
shared uvec2 counts[THREADS];

// Scores are not negative, so their bits are in their order. Those of the last to be chosen are found one by one.
void main() {
  if (row >= row_count() || finished <= COUNT) return;
  Words keys = Words(line(scores, group.x));
  uint least = 0;
  for (uint bit = 1u << 30; bit > 0; bit >>= 1) {
    uint count = 0;
    for (uint block = thread; block < finished; block += THREADS) count += uint(keys.at[block] >= (least | bit));
    if (sum_of_all(count) >= COUNT) least |= bit;
  }
  uint each = CEIL_DIV(finished, THREADS), start = thread * each, end = min(start + each, finished);
  uvec2 own_count = uvec2(0), before = uvec2(0);  // of higher scores, and of equal ones
  for (uint block = start; block < end; block++) own_count += uvec2(keys.at[block] > least, keys.at[block] == least);
  counts[thread] = own_count;
  uint ties = COUNT - uint(sum_of_all(own_count.x));
  for (uint other = 0; other < thread; other++) before += counts[other];
  for (uint block = start; block < end; block++) {
    bool higher = keys.at[block] > least, equal = keys.at[block] == least;
    if (higher || (equal && before.y < ties)) put(y, row, before.x + min(before.y, ties), block);
    before += uvec2(higher, equal);
  }
}
#endif
