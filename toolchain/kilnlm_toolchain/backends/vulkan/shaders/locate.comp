// Tells the host a buffer's address, and its first word.
readonly POINTER(Addresses, uint64_t, 8);

void main() {
  uint64_t buffer_at = Addresses(push.bindings).at[push.first_binding];
  OwnWords answers = OwnWords(Addresses(push.bindings).at[push.first_binding + 1]);
  if (thread == 0) answers.at[0] = uvec4(unpackUint2x32(buffer_at), Words(buffer_at).at[0], 0);
}
