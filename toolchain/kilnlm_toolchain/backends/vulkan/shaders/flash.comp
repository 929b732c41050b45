// `Attend` for prompts, on cooperative matrices, after attend.comp has readied the heads.
//
// A line is one of GROUP heads of one of ROWS rows, and a subgroup takes SIZE lines. Of such a run of rows, the
// first in each slot has the workgroup that does that slot's. Tiles start at the same positions in any call, and
// one that a line does not see leaves it as it was, so a row gets the same bits whatever lies beside it.
#define ROW (gl_NumWorkGroups.x - 1 - group.x)  // the longest work starts first
#include "seen.glsl"

const uint LINES = 64, TILE = 32, ROWS = LINES / GROUP, STEPS = PADDED / SIZE;
const uint PER_LINE = THREADS / LINES, QUADS = TILE / 4 / PER_LINE;  // threads, and what each has of its scores
const uint EACH = CEIL_DIV(TILE * HEAD_ITEMS, THREADS);
// In items of 16 bytes. One more in each line keeps banks apart.
const uint HEAD_STRIDE = HEAD_ITEMS + 1, SCORE_STRIDE = TILE / 4 + 1, WEIGHT_STRIDE = TILE / 8 + 1;

#define Sums coopmat<float, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseAccumulator>
#define Left coopmat<float16_t, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseB>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define FOR_ITEMS UNROLL for (uint i = 0, item = thread; i < EACH; i++, item += THREADS)

shared uvec4 heads[TILE * HEAD_STRIDE], scores[LINES * SCORE_STRIDE], weights[LINES * WEIGHT_STRIDE];
shared uint leader, lowest, highest;
uvec4 items[EACH];

// Positions that no line sees may hold anything, so their neighbours stand in.
void fetch(uint first, uint place) {
  FourWords tile = FourWords(control.state + uint64_t(place) * 16);
  uint least = max(lowest, first) - first, most = min(highest - first, TILE) - 1;
  FOR_ITEMS items[i] = tile.at[clamp(item / HEAD_ITEMS, least, most) * position_items + item % HEAD_ITEMS];
}

void share() {
  FOR_ITEMS if (item < TILE * HEAD_ITEMS) heads[item / HEAD_ITEMS * HEAD_STRIDE + item % HEAD_ITEMS] = items[i];
}

void main() {
  if (row >= row_count()) return;
  own = control.rows[row];
  if (row % ROWS > 0 && control.rows[max(row, 1) - 1].slot == own.slot) return;
  uint first_row = row / ROWS * ROWS, own_line = thread / PER_LINE, own_row = first_row + own_line / GROUP;
  uint top_line = gl_SubgroupID * SIZE, first_quad = thread % PER_LINE * QUADS, start, end;
  Row other = control.rows[min(own_row, row_count() - 1)];
  bool live = own_line < ROWS * GROUP && own_row < row_count() && other.slot == own.slot;
  find_seen(other, start, end);
  if (thread == 0) leader = row, lowest = ~0u, highest = 0;
  barrier();
  if (live) atomicMin(leader, own_row), atomicMin(lowest, start), atomicMax(highest, end);
  barrier();
  if (leader != row) return;

  Left queries[STEPS];
  for (uint first = 0; first < LINES; first += TILE) {
    FOR_ITEMS {
      uint at = first + item / HEAD_ITEMS, from = min(first_row + at / GROUP, row_count() - 1);
      items[i] = FourWords(line(readied, from)).at[(first_head + at % GROUP) * HEAD_ITEMS + item % HEAD_ITEMS];
    }
    share();
    barrier();
    if (top_line - first < TILE) {
      UNROLL for (uint k = 0; k < STEPS; k++)
        coopMatLoad(queries[k], heads, top_line % TILE * HEAD_STRIDE + k * SIZE / 8, HEAD_STRIDE, BY_ROWS);
    }
    barrier();
  }

  Sums sums[STEPS];
  UNROLL for (uint k = 0; k < STEPS; k++) sums[k] = Sums(0.0);
  float top = LOWEST, total = 0;
  uint first_tile = lowest / TILE * TILE, last_tile = (highest - 1) / TILE * TILE, place = place_of(first_tile);
  fetch(first_tile, place);
  for (uint first = first_tile; first <= last_tile; first += TILE) {
    uint next = min(first + TILE, last_tile);
    share();
    fetch(first, place + VALUES_AFTER);
    place = place_of(next);
    barrier();
    UNROLL for (uint j = 0; j < TILE; j += SIZE) {
      Sums products = Sums(0.0);
      UNROLL for (uint k = 0; k < STEPS; k++) {
        Right keys;
        coopMatLoad(keys, heads, j * HEAD_STRIDE + k * SIZE / 8, HEAD_STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
        products = coopMatMulAdd(queries[k], keys, products);
      }
      coopMatStore(products, scores, top_line * SCORE_STRIDE + j / 4, SCORE_STRIDE, BY_ROWS);
    }
    barrier();
    share();
    fetch(next, place);

    vec4 found[QUADS], tops = vec4(top);
    UNROLL for (uint i = 0; i < QUADS; i++) {
      vec4 score = uintBitsToFloat(scores[own_line * SCORE_STRIDE + first_quad + i]);
      UNROLL for (uint j = 0; j < 4; j++)
        found[i][j] = first + 4 * (first_quad + i) + j - start < end - start ? capped(score[j], CAP) : LOWEST;
      tops = max(tops, found[i]);
    }
    float new_top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    UNROLL for (uint apart = 1; apart < PER_LINE; apart *= 2) new_top = max(new_top, subgroupShuffleXor(new_top, apart));
    float fade = new_top == top ? 1 : exp(top - new_top);
    top = new_top, total *= fade;
    UNROLL for (uint i = 0; i < QUADS; i += 2) {
      vec4 a = exp(found[i] - max(top, LOWEST / 2)), b = exp(found[i + 1] - max(top, LOWEST / 2));
      total += dot(a + b, vec4(1));
      weights[own_line * WEIGHT_STRIDE + (first_quad + i) / 2] =
          uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw));
    }
    // No thread knows which elements of a matrix it holds, so the lines' factors become a matrix too.
    UNROLL for (uint i = 0; i < QUADS; i++) scores[own_line * SCORE_STRIDE + first_quad + i] = uvec4(floatBitsToUint(fade));
    barrier();

    Sums fades;
    coopMatLoad(fades, scores, top_line * SCORE_STRIDE, SCORE_STRIDE, BY_ROWS);
    UNROLL for (uint k = 0; k < STEPS; k++) sums[k] = sums[k] * fades;
    UNROLL for (uint j = 0; j < TILE; j += SIZE) {
      Left shares;
      coopMatLoad(shares, weights, top_line * WEIGHT_STRIDE + j / 8, WEIGHT_STRIDE, BY_ROWS);
      UNROLL for (uint k = 0; k < STEPS; k++) {
        Right values;
        coopMatLoad(values, heads, j * HEAD_STRIDE + k * SIZE / 8, HEAD_STRIDE, BY_ROWS);
        sums[k] = coopMatMulAdd(shares, values, sums[k]);
      }
    }
    barrier();
  }

  UNROLL for (uint apart = 1; apart < PER_LINE; apart *= 2) total += subgroupShuffleXor(total, apart);
  total = divisor(own_line % GROUP, top, total);
  OwnQuads result = OwnQuads(line(y, own_row) + 4 * (first_head + own_line % GROUP) * HEAD_SIZE);
  UNROLL for (uint first = 0; first < PADDED; first += TILE) {
    UNROLL for (uint j = 0; j < TILE; j += SIZE)
      if (first + j < PADDED)
        coopMatStore(sums[min((first + j) / SIZE, STEPS - 1)], scores, top_line * SCORE_STRIDE + j / 4, SCORE_STRIDE, BY_ROWS);
    barrier();
    UNROLL for (uint i = first_quad; i < first_quad + QUADS; i++)
      if (live && first + 4 * i < HEAD_SIZE)
        result.at[first / 4 + i] = uintBitsToFloat(scores[own_line * SCORE_STRIDE + i]) / total;
    barrier();
  }
}
