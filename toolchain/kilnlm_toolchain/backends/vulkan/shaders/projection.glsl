// What gemv.comp and gemm.comp share: which tiles a task multiplies, and what becomes of the products.
//
// There are up to three matrices of FORMAT, each with its own output. If PAIRED there are two, and one output.
// A task takes TASK_TILES tiles of one matrix, or of both of a pair.
#include "formats.glsl"
#include "input.glsl"

const uint TASKS0 = CEIL_DIV(OUTPUTS0, TILE * TASK_TILES), TASKS1 = CEIL_DIV(OUTPUTS1, TILE * TASK_TILES);

uint part, first_tile, outputs;

void find_task(uint task) {
  part = PAIRED != 0 || OUTPUTS1 == 0 || task < TASKS0 ? 0 : OUTPUTS2 == 0 || task < TASKS0 + TASKS1 ? 1 : 2;
  first_tile = (task - (part > 0 ? TASKS0 : 0) - (part > 1 ? TASKS1 : 0)) * TASK_TILES;
  outputs = part == 0 ? OUTPUTS0 : part == 1 ? OUTPUTS1 : OUTPUTS2;
}

uint64_t tile_at(const Format f, bool second, uint tile, uint expert) {
  uint tiles = CEIL_DIV(outputs, TILE);
  uint64_t matrix = uint64_t(second || part == 1 ? matrix1 : part == 0 ? matrix0 : matrix2);
  return matrix + uint64_t(expert * tiles + min(first_tile + tile, tiles - 1)) * tile_bytes(f, BLOCKS);
}

float bias_of(uint matrix, uint i) {
  if ((BIASED >> matrix & 1) == 0) return 0;
  return (matrix == 0 ? bias0 : matrix == 1 ? bias1 : bias2).at[i];
}

#ifdef HAS_ROUTES
uint expert_of(uint row, uint choice) { return min(uint(get(routes, row, choice)), EXPERTS - 1); }
float share_of(uint row, uint choice) { return get(routes, row, USED + choice); }
#endif

// An expert's share goes into its hidden row, so the closing matrices' products are simply added up.
float finished(uint row, uint choice, uint column, float first, float second) {
  precise float value = first, up = second;
#ifdef CLOSING
  for (uint other = choice; BIASED != 0 && other < choice + JOINED; other++)
    value += share_of(row, other) * bias_of(0, expert_of(row, other) * outputs + column);
#else
  uint at = column;
#ifdef OPENING
  at += expert_of(row, choice) * outputs;
#endif
  value += bias_of(part, at), up += PAIRED != 0 ? bias_of(1, at) : 0;
#endif
#ifdef GATE_CLAMPED
  up = clamp(up, -CLAMPED_LIMIT, CLAMPED_LIMIT) + 1;
#endif
#ifdef GATE
  value = GATE(value) * (PAIRED != 0 ? up : 1);
#endif
#ifdef OPENING
  value *= share_of(row, choice);
#endif
  return capped(value, CAP);
}

// Logits have room for one turn's rows.
uint64_t output_line(uint row, uint choice) {
  return line(part == 0 ? y0 : part == 1 ? y1 : y2, IN_HEAD != 0 ? row - push.first : row * LINES_OF_ROW + choice);
}

#ifdef HAS_RESIDUAL
#define ADDED(Type, row, i) Type(line(residual, row)).at[i]
#else
#define ADDED(Type, row, i) 0
#endif
