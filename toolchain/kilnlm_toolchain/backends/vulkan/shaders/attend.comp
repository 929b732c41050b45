// `Attend`. A workgroup takes one row, GROUP heads of one KV head, and every so-manyth tile of 64 positions.
// Of the workgroups that share out a row's tiles, the last to finish merges their results.
// With `readied`, it leaves the queries there as halves, and the attending to flash.comp.
#define ROW (push.first + group.x)
#include "seen.glsl"

const uint TILE = 64, KEY = GROUP, VALUE = GROUP + 1;
const uint PAIRS = PADDED / 2, EACH = TILE / PARTS, TURNS = CEIL_DIV(GROUP * TILE, THREADS);

shared vec4 queries[GROUP * PADDED / 4];
shared float work[max((GROUP + 2) * PADDED, PARTS * GROUP * PADDED)];
shared float scores[GROUP][TILE], weights[GROUP][TILE], tops[GROUP], fading[GROUP];
shared uint places[TILE], arrived;

float raw_element(uint head, uint i) {
  if (i >= HEAD_SIZE) return 0;
#ifdef HAS_K
  if (head >= KEY) return get(head == KEY ? k : v, row, kv_head * HEAD_SIZE + i);
#endif
#ifdef HAS_Q
  return get(q, row, (first_head + head) * HEAD_SIZE + i);
#else
  return 0;
#endif
}

float norm_weight(uint head, uint i) {
#ifdef HAS_Q_NORM
  if (head < KEY) return q_norm_weight.at[i];
#endif
#ifdef HAS_K_NORM
  if (head == KEY) return k_norm_weight.at[i];
#endif
  return 1;
}

float ready_element(uint head, uint i) {
  float value = work[head * PADDED + i] * norm_weight(head, i);
#ifdef HAS_ROTATION
  if (head == VALUE) return value;
  uint partner = partner_of(i, ROTATION_WIDTH, HALVES != 0);
  vec2 turn = rotation_of(rotation, row, i, ROTATION_WIDTH, HALVES != 0);
  value = value * turn.x + work[head * PADDED + partner] * norm_weight(head, partner) * turn.y;
#endif
  return value;
}

// Normalises and rotates heads, of which the queries come first, and then the key and the value.
void ready_heads(uint first, uint end) {
  for (uint i = first * PADDED + thread; i < end * PADDED; i += THREADS) work[i] = raw_element(i / PADDED, i % PADDED);
  barrier();
  const vec3 EPSILONS = vec3(Q_EPSILON, K_EPSILON, V_EPSILON);  // negative for no norm
  if (any(greaterThanEqual(EPSILONS, vec3(0)))) {
    float squares = 0;
    for (uint i = thread % 16, head = thread / 16; head >= first && head < end && i < PADDED; i += 16)
      squares += work[head * PADDED + i] * work[head * PADDED + i];
    of_threads[thread] = squares;
    barrier();
  }
  for (uint quad = first * PADDED / 4 + thread; quad < end * PADDED / 4; quad += THREADS) {
    uint head = quad / (PADDED / 4), start = quad % (PADDED / 4) * 4;
    float epsilon = head < KEY ? EPSILONS.x : head == KEY ? EPSILONS.y : EPSILONS.z, squares = 0;
    vec4 values;
    UNROLL for (uint i = 0; i < 4; i++) values[i] = start + i < HEAD_SIZE ? ready_element(head, start + i) : 0;
    if (epsilon >= 0) {
      UNROLL for (uint i = 0; i < 16; i++) squares += of_threads[head * 16 + i];
      values *= rms_factor(squares, HEAD_SIZE, epsilon);
    }
    if (head < KEY) {
#ifdef HAS_GROWTH
      values *= 1 + GROWTH_RATE * log(1.0 + own.position / GROWTH_PERIOD);
#endif
      queries[quad] = values *= SCALE;
#ifdef HAS_READIED
      Pairs to = Pairs(line(readied, row) + 2 * first_head * PADDED);
      to.at[2 * quad] = packed(values.xy), to.at[2 * quad + 1] = packed(values.zw);
#endif
    } else {
      Pairs to = pairs_at(place_of(own.position) + (head - KEY) * VALUES_AFTER);
      to.at[start / 2] = packed(values.xy), to.at[start / 2 + 1] = packed(values.zw);
    }
  }
}

#ifdef HAS_Q
void give(uint head, uint i, float sum, float top, float total) {
  put(y, row, (first_head + head) * HEAD_SIZE + i, sum / divisor(head, top, total));
}

#ifdef HAS_SPLITS
SharedFloats split_of(uint head, uint split) {
  return SharedFloats(line(splits, group.x) + 4 * ((first_head + head) * SPLITS + split) * (HEAD_SIZE + 2));
}

void merge(uint count) {
  SharedInts counter = SharedInts(uint64_t(arrivals) + 4 * (group.x * gl_NumWorkGroups.y + group.y));
  sync_memory();
  if (thread == 0) arrived = atomicAdd(counter.at[0], 1);
  sync_memory();
  if (arrived != count - 1) return;
  if (thread == 0) counter.at[0] = 0;
  if (thread < GROUP * count) {
    SharedFloats split = split_of(thread / count, thread % count);
    scores[thread / count][thread % count] = split.at[HEAD_SIZE], scores[thread / count][SPLITS + thread % count] = split.at[HEAD_SIZE + 1];
  }
  barrier();
  for (uint item = thread; item < GROUP * HEAD_SIZE; item += THREADS) {
    uint head = item / HEAD_SIZE, i = item % HEAD_SIZE;
    float top = LOWEST, total = 0, sum = 0;
    for (uint split = 0; split < count; split++) top = max(top, scores[head][split]);
    for (uint first = 0; first < count; first += 8) {
      UNROLL for (uint next = 0; next < 8; next++) {
        uint split = min(first + next, count - 1);
        float factor = first + next < count ? exp(scores[head][split] - top) : 0;
        total += factor * scores[head][SPLITS + split], sum += factor * split_of(head, split).at[i];
      }
    }
    give(head, i, sum, top, total);
  }
}
#endif
#endif

void main() {
  if (row >= row_count()) return;
  own = control.rows[row];
  // It sees `length` positions from `start` on. In a sparse layer the chosen blocks come before those.
  uint start, end, picked = 0;
  find_seen(own, start, end);
#ifdef HAS_CHOSEN
  if (end / BLOCK > CHOSEN_WIDTH) picked = CHOSEN_WIDTH * BLOCK, start = end / BLOCK * BLOCK;
#endif
  uint length = picked + end - start, tiles = CEIL_DIV(length, TILE), count = clamp(tiles, 1, gl_NumWorkGroups.z);
  if (group.z >= count) return;
  // The workgroup that reads the row's own position stores it.
  bool stores = (phase & STORES) != 0 && ((phase & COMPUTES) != 0 ? (tiles - 1) % count == group.z : group.y % GROUPS == 0);
#ifdef HAS_READIED
  ready_heads(0, stores ? VALUE + 1 : KEY);
#else
  ready_heads((phase & COMPUTES) != 0 ? 0 : KEY, stores ? VALUE + 1 : KEY);
#endif
#if defined HAS_Q && !defined HAS_READIED
  if ((phase & COMPUTES) == 0) return;
  if (stores) memoryBarrierBuffer();

  uint pair = thread % PAIRS, part = min(thread / PAIRS, PARTS - 1);
  vec2 sums[GROUP], running[TURNS];  // the latter: the top score, and the sum of the weights of one place in the tiles
  UNROLL for (uint head = 0; head < GROUP; head++) sums[head] = vec2(0);
  UNROLL for (uint turn = 0; turn < TURNS; turn++) running[turn] = vec2(LOWEST, 0);
  for (uint first = group.z * TILE; first < length; first += count * TILE) {
    if (thread < TILE) {
      uint i = min(first + thread, length - 1), position = start + i - picked;
#ifdef HAS_CHOSEN
      if (i < picked) position = min(uint(get(chosen, row, i / BLOCK)) * BLOCK + i % BLOCK, own.position);
#endif
      places[thread] = place_of(position);
    }
    barrier();
    Pair values[EACH];
    UNROLL for (uint i = 0; i < EACH; i++) values[i] = pairs_at(places[part * EACH + i] + VALUES_AFTER).at[pair];

    float products[GROUP];  // four threads take a position
    UNROLL for (uint head = 0; head < GROUP; head++) products[head] = 0;
    UNROLL for (uint first_eight = 0; first_eight < PADDED / 8; first_eight += 4) {
      uint eight = first_eight + thread % 4;
      if (PADDED % 32 != 0 && eight >= PADDED / 8) continue;
      vec4 low, high;
      load_eight(places[thread / 4], eight, low, high);
      UNROLL for (uint head = 0; head < GROUP; head++)
        products[head] += dot(low, queries[head * PADDED / 4 + 2 * eight]) + dot(high, queries[head * PADDED / 4 + 2 * eight + 1]);
    }
    UNROLL for (uint head = 0; head < GROUP; head++) {
      float score = products[head] + subgroupShuffleXor(products[head], 1);
      score += subgroupShuffleXor(score, 2);
      if (thread % 4 == head % 4) scores[head][thread / 4] = first + thread / 4 < length ? capped(score, CAP) : LOWEST;
    }
    barrier();

    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
      uint head = min(turn * THREADS / TILE + thread / TILE, GROUP - 1);
      float top = running[turn].x;
      UNROLL for (uint i = 0; i < TILE; i += 4) top = max(top, scores[head][i + thread % 4]);
      top = max(top, subgroupShuffleXor(top, 1));
      top = max(top, subgroupShuffleXor(top, 2));
      float fade = exp(running[turn].x - top), weight = exp(scores[head][thread % TILE] - top);
      running[turn] = vec2(top, running[turn].y * fade + weight);
      weights[head][thread % TILE] = weight;
      if (thread % TILE == 0) fading[head] = fade;
    }
    barrier();

    UNROLL for (uint head = 0; head < GROUP; head++) {
      sums[head] *= fading[head];
      UNROLL for (uint i = 0; i < EACH; i++) sums[head] += weights[head][part * EACH + i] * unpacked(values[i]);
    }
  }

  barrier();
  UNROLL for (uint head = 0; head < GROUP; head++) {
    uint at = (part * GROUP + head) * PADDED + 2 * pair;
    if (thread < PARTS * PAIRS) work[at] = sums[head].x, work[at + 1] = sums[head].y;
  }
  UNROLL for (uint turn = 0; turn < TURNS; turn++) {
    uint head = turn * THREADS / TILE + thread / TILE;
    float total = running[turn].y + subgroupShuffleXor(running[turn].y, 1);
    total += subgroupShuffleXor(total, 2);
    if (head < GROUP && thread % 4 == 0) scores[head][thread % TILE / 4] = total;
    if (head < GROUP && thread % TILE == 0) tops[head] = running[turn].x;
  }
  barrier();
  for (uint item = thread; item < GROUP * HEAD_SIZE; item += THREADS) {
    uint head = item / HEAD_SIZE, i = item % HEAD_SIZE;
    float sum = 0, total = 0;
    UNROLL for (uint other = 0; other < PARTS; other++) sum += work[(other * GROUP + head) * PADDED + i];
    UNROLL for (uint other = 0; other < TILE / 4; other++) total += scores[head][other];
    if (count == 1) give(head, i, sum, tops[head], total);
#ifdef HAS_SPLITS
    SharedFloats split = split_of(head, group.z);
    if (count > 1) split.at[i] = sum;
    if (count > 1 && i == 0) split.at[HEAD_SIZE] = tops[head], split.at[HEAD_SIZE + 1] = total;
#endif
  }
#ifdef HAS_SPLITS
  if (count > 1) merge(count);
#endif
#endif
}
