// `DeltaRule` and `Scan`, but for their norms. A workgroup takes 32 value columns of one head through a slot's rows,
// and a thread keeps every eighth key element of one column.
//
// A head's state is its matrix, [key element][value element], and then a log for each workgroup:
//     [the position of the first guess, their count, padding][guess][its key, each column's change, its decay]
const uint PARTS = THREADS / 32, EACH = CEIL_DIV(KEYS, PARTS), ENTRY = KEYS + 33, LOG = 4 + REWIND * ENTRY;
const uint HEADS = DECAYS_WIDTH;

shared vec2 reads[2][THREADS];
shared vec4 products[2][PARTS];

uint head = group.y, lane = thread % 32, part = thread / 32, column = min(group.z * 32 + lane, VALUES - 1);
bool real = group.z * 32 + lane < VALUES;
float state[EACH];

#define FOR_KEYS UNROLL for (uint j = 0, key = part; j < EACH; j++, key += PARTS)
#define OWN (KEYS % PARTS == 0 || key < KEYS)

float learned(float old, float decay, float key, float change) {
  precise float result = fma(key, change, old * decay);
  return result;
}

void main() {
  if (group.x >= row_count() || control.rows[group.x].before >= 0) return;
  uint64_t page = control.state + uint64_t(page_start(CACHE, control.rows[group.x].slot, 0, PAGE_UNITS)) * UNIT;
  uint64_t start = page + page_offset + head * 4 * (KEYS * VALUES + CEIL_DIV(VALUES, 32) * LOG);
  OwnFloats matrix = OwnFloats(start), log_ = OwnFloats(start + 4 * (KEYS * VALUES + group.z * LOG));
  uint position = control.rows[group.x].position;
  FOR_KEYS state[j] = OWN ? matrix.at[key * VALUES + column] : 0;
  uint kept = position > 0 ? min(min(position - uint(log_.at[0]), uint(log_.at[1])), REWIND) : 0;
  for (uint at = 4; at < 4 + kept * ENTRY; at += ENTRY) {
    FOR_KEYS if (OWN) state[j] = learned(state[j], log_.at[at + KEYS + 32], log_.at[at + key], log_.at[at + KEYS + lane]);
  }
  sync_memory();

#ifdef OP_SCAN
  uint key_at = HEADS * VALUES + head / (HEADS / KEY_HEADS) * KEYS, query_at = key_at + KEY_HEADS * KEYS;
  uint value_at = head * VALUES + column;
#else
  uint query_at = head % KEY_HEADS * KEYS, key_at = query_at + KEY_HEADS * KEYS;
  uint value_at = 2 * KEY_HEADS * KEYS + head * VALUES + column;
#endif
  uint guesses = 0, turn = 0;
  int row = int(group.x);
  do {
    Row own = control.rows[row];
    Floats values = Floats(line(qkv, row));
    if (own.guess != 0 && guesses == 0) {
      FOR_KEYS if (real && OWN) matrix.at[key * VALUES + column] = state[j];
      if (thread == 0) log_.at[0] = own.position;
    }
    float keys[EACH], value = values.at[value_at], time = get(decays, row, head) + biases.at[head];
    vec2 read = vec2(0);     // by the key and the query
    vec4 product = vec4(0);  // k . k, q . q, k . q
    FOR_KEYS {
      vec2 both = OWN ? vec2(values.at[key_at + key], values.at[query_at + key]) : vec2(0);
      state[j] = own.position > 0 ? state[j] : 0;
      keys[j] = both.x, read += state[j] * both, product.xyz += both.xyx * both.xyy;
    }
    reads[turn][thread] = read;
    if (lane == 0) products[turn][part] = product;
    barrier();
    read = vec2(0), product = vec4(0);
    UNROLL for (uint other = 0; other < PARTS; other++) read += reads[turn][other * 32 + lane], product += products[turn][other];

    float small = exp(-abs(time));  // softplus
    time = max(time, 0) + (small < 0.02 ? small * (1 - small * (0.5 - small * (1.0 / 3 - small / 4))) : log(1 + small));
    float decay = exp(rates.at[head] * time);
#ifdef OP_SCAN
    float change = value * time, result = decay * read.y + change * product.z + skips.at[head] * value;
#else
    vec2 unit = inversesqrt(product.xy + L2_EPSILON);
    float change = (value - decay * read.x * unit.x) * sigmoid(get(strengths, row, head)) * unit.x;
    float result = (decay * read.y + change * product.z) * unit.y * inversesqrt(float(KEYS));
#endif
    if (part == 0 && real) put(y, row, head * VALUES + column, result);
    FOR_KEYS state[j] = learned(state[j], decay, keys[j], change);

    if (own.guess != 0) {
      uint at = 4 + guesses * ENTRY;
      FOR_KEYS if (lane == 0 && OWN) log_.at[at + key] = keys[j];
      if (part == 0) log_.at[at + KEYS + lane] = change;
      if (thread == 0) log_.at[at + KEYS + 32] = decay;
    }
    guesses = own.guess != 0 ? guesses + 1 : 0;
    row = own.after, turn ^= 1;
  } while (row >= 0);
  FOR_KEYS if (guesses == 0 && real && OWN) matrix.at[key * VALUES + column] = state[j];
  if (thread == 0) log_.at[1] = guesses;
}
