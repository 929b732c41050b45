// Starts a turn. In a call's first, it checks the arguments and moves them into `control`. One workgroup.
#include "call.glsl"

readonly POINTER(Addresses, uint64_t, 8);
uint64_t bound(uint index) { return Addresses(push.bindings).at[push.first_binding + index]; }
const uint ROWS = 0, STOP = 1, RECORDS = 2, MASKS = 3, STATE = 4, RESULTS = 5;
const uint LENGTHS = STOP;  // an encoder's floats are its records

shared uint called[CALL_LENGTH], is_bad;
#define FOR_ROWS for (uint row = thread; row < count; row += THREADS)

#if ENCODES
shared uint lengths[THREADS];

bool load(uint count) {
  uint texts = CALLED(STEPS), each = CEIL_DIV(texts, THREADS), first = thread * each, end = min(first + each, texts), start = 0;
  Words given = Words(bound(LENGTHS)), tokens = Words(bound(ROWS));
  bool good = true;
  for (uint text = first; text < end; text++) {
    uint length = given.at[text];
    good = good && length - 1 < CONTEXT && length % max(POOLED_GROUP, 1) == 0;
    start += min(length, count + 1);
  }
  lengths[thread] = start;
  if (sum_of_all(start) != count || sum_of_all(float(!good)) > 0) return false;
  start = 0;
  for (uint other = 0; other < thread; other++) start += lengths[other];
  for (uint text = first; text < end; start += given.at[text++]) control.text_starts[text] = start;
  sync_memory();
  FOR_ROWS {
    uint text = 0;
    for (uint bit = 1u << findMSB(texts); bit > 0; bit >>= 1)
      if ((text | bit) < texts && control.text_starts[text | bit] <= row) text |= bit;
    uint token = tokens.at[row], segment = tokens.at[count + row], next = text + 1 < texts ? control.text_starts[text + 1] : count;
    control.rows[row] = Row(token, text, row - control.text_starts[text], segment, -1, -1, next - 1 - row, 0, ivec3(0), 0);
    good = good && (TOKEN_IDS == 0 || token < TOKEN_IDS) && (SEGMENTS == 0 || segment < SEGMENTS);
  }
  return good;
}
#else
// Whether the row after `row` by so many is in its slot, as far on.
bool follows(uint row, uint by, uint count) {
  return by < count - row && control.rows[row + by].slot == control.rows[row].slot &&
         control.rows[row + by].position == control.rows[row].position + by;
}

// Whether its token exists, and the pages that it will write.
bool is_good(Row own, uint steps) {
  const uint units[] = UNITS_OF_PAGES;
  uint last = own.position + steps - 1;
  bool good = own.token < TOKEN_IDS && own.slot < control.slots && own.position < CONTEXT && last < CONTEXT &&
              last / PAGE < control.pages && own.given <= DETAILED_ROWS;
  for (uint cache = 0; good && cache < CACHES; cache++) {
    uint paged = uint(cache != RECURRENT_CACHE);  // that one has only its first page
    for (uint page = paged * own.position / PAGE; page <= paged * last / PAGE; page++) {
      uint start = Words(control.state + HEADER_BYTES).at[(cache * control.slots + own.slot) * control.pages + page];
      good = good && start >= control.pool_start && uint64_t(start) + units[cache] <= control.pool_end;
    }
  }
  return good;
}

// Whether it lies within its line, and names only tokens.
bool is_good_record(uint number) {
  Words record = Words(control.records + 4ul * number * CALLED(RECORD_WORDS));
  uint known = record.at[FIELD_HISTORY], biases = record.at[FIELD_BIASES], start = FIELDS + CALLED(STEPS);
  if (int(known | biases | record.at[FIELD_PROMPT]) < 0 || start + known + 2ul * biases > CALLED(RECORD_WORDS)) return false;
  uint top = 0;
  for (uint i = thread; i < known + biases; i += THREADS) top = max(top, record.at[start + (i < known ? i : 2 * i - known)]);
  return top < VOCAB;
}

bool load(uint count) {
  Words rows = Words(bound(ROWS)), details = Words(control.state + DETAILS_AT);
  uint arithmetic = min(rows.at[count] >> ARITHMETIC_SHIFT, AS_ANSWER), steps = CALLED(STEPS);
  if (thread < STOP_TOKENS) control.stop[thread] = steps > 1 ? int(Words(bound(STOP)).at[thread]) : NO_TOKEN;
  FOR_ROWS {
    Row own = Row(rows.at[row], rows.at[count + row] ^ arithmetic << ARITHMETIC_SHIFT, rows.at[2 * count + row], 0, -1, -1, 0, 0, ivec3(0), 0);
    if (GIVEN_WIDTH > 0 && row < min(details.at[0], DETAILED_ROWS)) {
      uint at = (1 + row) * DETAIL_WORDS;
      own.offsets = ivec3(details.at[at], details.at[at + 1], details.at[at + 2]);
      own.ahead = details.at[at + DETAIL_AHEAD], own.given = details.at[at + DETAIL_GIVEN];
    }
    control.rows[row] = own;
    if (row == 0) control.line[0] = int(own.token);
  }
  sync_memory();
  bool good = true;
  FOR_ROWS {
    Row own = control.rows[row];
    int before = RECURRENT_CACHE >= 0 || steps > 1 ? int(row) - 1 : -1;
    while (before >= 0 && control.rows[before].slot != own.slot) before--;
    control.rows[row].before = before;
    if (before >= 0) control.rows[before].after = int(row);
    bool far_from_the_end = true;
    for (uint by = 1; RECURRENT_CACHE >= 0 && by <= REWIND; by++) far_from_the_end = far_from_the_end && follows(row, by, count);
    control.rows[row].guess = uint(!far_from_the_end && row > CALLED(SKIP) && follows(row - 1, 1, count));
    good = good && is_good(own, steps) && follows(row, own.ahead, count) && (in_rounds() ? follows(0, row, count) : steps == 1 || before < 0);
  }
  for (uint line = 0; CALLED(RECORD_WORDS) > 0 && line < (in_rounds() ? 1 : control.wanted); line++)
    good = is_good_record(line) && good;

  // The host cannot see the arithmetic. If it has assumed one that takes other kernels, it must start again.
  bool differs = arithmetic == AS_PROMPT ? count <= DIRECT_ROWS || control.wanted > DIRECT_ROWS : count > DIRECT_ROWS;
  if (thread == 0 && differs && arithmetic != CALLED(ARITHMETIC) && CALLED(OUTPUT) < OUTPUT_DRAFTS)
    control.count = control.wanted = 0, SharedInts(call).at[CALL_ARITHMETIC] = int(arithmetic), SharedInts(call).at[CALL_DONE] = 1;
  return good;
}
#endif

void main() {
  if (thread < CALL_LENGTH) called[thread] = SharedInts(call).at[thread];
  if (thread == 0) is_bad = 0;
  bool starts = (barrier(), called[CALL_SERIAL] != control.serial);
  sync_memory();
  uint count = called[CALL_COUNT], units = called[CALL_STATE_UNITS];
  if (starts) {
    if (thread < CALL_LENGTH) control.call[thread] = called[thread];
    if (thread == 0) {
      uint64_t state = bound(STATE);
      uvec4 header = FourWords(state).at[0];
      control.state = state, control.scratch = state + SCRATCH_AT;
      control.room = ENCODES != 0 ? uint(uint64_t(units) * UNIT / called[CALL_ROW_BYTES]) / FEW_ROWS * FEW_ROWS : CHUNK;
      control.slots = header.x, control.pages = header.y, control.pool_start = header.z, control.pool_end = min(header.w, units);
      control.records = bound(RECORDS), control.masks = bound(MASKS), control.results = bound(RESULTS);
      control.count = count, control.skip = called[CALL_SKIP], control.wanted = called[CALL_WANTED];
      control.serial = called[CALL_SERIAL], control.turn = control.given = control.rounds = control.drafted = 0;
      control.vocabulary = called[CALL_OUTPUT] >= OUTPUT_DRAFTS ? called[CALL_VOCABULARY] : VOCAB;
    }
    sync_memory();
    if (!load(count)) is_bad = 1;
    sync_memory();
    // A fault fills the output. Read as a float, its code is a NaN.
    if (is_bad != 0 || CALLED(STEPS) > 1 && ENCODES == 0 || in_rounds()) {
      for (uint i = thread; i < CALLED(OUT_WORDS); i += THREADS) SharedInts(control.results).at[i] = is_bad != 0 ? BAD_ROW : NO_TOKEN;
    }
    if (is_bad != 0 && thread == 0) control.count = control.wanted = 0, SharedInts(call).at[CALL_DONE] = 1;
  }
  if (!in_rounds() || thread > 0 || control.count == 0) return;

  // The check has all rows, as they were loaded. A draft has the first alone.
  uint part = part_of_round(), position = control.rows[1].position - 1;
  bool drafting = is_drafting();
  for (uint row = 0; row < count; row++) control.rows[row].token = control.line[row];
  control.rows[0].token = control.line[drafting ? part : 0], control.rows[0].position = position + (drafting ? part : 0);
  control.rows[0].after = drafting ? -1 : 1;
  control.count = control.wanted = drafting ? 1 : count, control.drafted = drafting ? part : 0;
  control.vocabulary = drafting ? CALLED(VOCABULARY) : VOCAB;
}
