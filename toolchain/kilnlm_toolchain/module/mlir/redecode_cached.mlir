// `redecode`, computed only from where the input differs from the last one to the end of its text.
// Padding looks like token 0, so the text is taken to end with the first 0 after its last other token, and
// one position later each time that the same input comes again. The outputs after that are ${no_token}.

// IREE moves the accesses of a global across calls, so only the entry point touches these.
util.global private mutable @has_state = false
util.global private mutable @kept_state : !hal.buffer_view
util.global private mutable @kept_tokens : !hal.buffer_view
util.global private mutable @kept_outputs : !hal.buffer_view
util.global private mutable @marked = 0 : index  // the length at which a recurrent state was copied to slot 1

// Twice the first position to compute, plus 1 if its token is unchanged; and the length without the last zeros.
util.func private @survey(%tokens: tensor<${seq}xi32>, %kept_view: !hal.buffer_view, %outputs_view: !hal.buffer_view) -> (index, index) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %seq = arith.constant ${seq} : i32
  %none = arith.addi %seq, %seq : i32
  %kept = hal.tensor.import %kept_view : !hal.buffer_view -> tensor<${seq}xi32>
  %outputs = hal.tensor.import %outputs_view : !hal.buffer_view -> tensor<${seq}xi32>
  %latest = arith.constant dense<2147483647> : tensor<i32>
  %empty = arith.constant dense<0> : tensor<i32>
  %found:2 = linalg.generic {iterator_types = ["reduction"], indexing_maps = [
      affine_map<(i) -> (i)>, affine_map<(i) -> (i)>, affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>]}
      ins(%tokens, %kept, %outputs : tensor<${seq}xi32>, tensor<${seq}xi32>, tensor<${seq}xi32>) outs(%latest, %empty : tensor<i32>, tensor<i32>) {
  ^position(%token: i32, %before: i32, %output: i32, %first: i32, %length: i32):
    %index = linalg.index 0 : index
    %at = arith.index_cast %index : index to i32
    %even = arith.addi %at, %at : i32
    %odd = arith.addi %even, %one : i32
    %changed = arith.cmpi ne, %token, %before : i32
    %lacking = arith.cmpi slt, %output, %zero : i32
    %if_same = arith.select %lacking, %odd, %none : i32
    %key = arith.select %changed, %even, %if_same : i32
    %real = arith.cmpi ne, %token, %zero : i32
    %next = arith.addi %at, %one : i32
    %end = arith.select %real, %next, %zero : i32
    %earliest = arith.minsi %first, %key : i32
    %longest = arith.maxsi %length, %end : i32
    linalg.yield %earliest, %longest : i32, i32
  } -> (tensor<i32>, tensor<i32>)
  %key_i32 = flow.tensor.load %found#0 : tensor<i32>
  %length_i32 = flow.tensor.load %found#1 : tensor<i32>
  %key = arith.index_cast %key_i32 : i32 to index
  %length = arith.index_cast %length_i32 : i32 to index
  util.return %key, %length : index, index
}

// Returns the outputs up to `end`, and the state.
util.func private @compute(%start: index, %end: index, %tokens: !hal.buffer_view, %outputs: !hal.buffer_view, %state: !hal.buffer_view)
    -> (!hal.buffer_view, !hal.buffer_view) {
  // IREE 3.11 garbles the 64-bit arguments of a call that is not inlined.
  %from = arith.index_cast %start : index to i32
  %to = arith.index_cast %end : index to i32
  %results:2 = util.call @compute_apart(%from, %to, %tokens, %outputs, %state)
      : (i32, i32, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view) -> (!hal.buffer_view, !hal.buffer_view)
  util.return %results#0, %results#1 : !hal.buffer_view, !hal.buffer_view
}

util.func private @compute_apart(%from: i32, %to: i32, %tokens_view: !hal.buffer_view, %outputs_view: !hal.buffer_view, %view: !hal.buffer_view)
    -> (!hal.buffer_view, !hal.buffer_view) attributes {inlining_policy = #util.inline.never} {
  %start = arith.index_cast %from : i32 to index
  %end = arith.index_cast %to : i32 to index
  %c0 = arith.constant 0 : index
  %seq = arith.constant ${seq} : index
  %none = arith.constant ${no_token} : i32
  %mark = arith.constant ${seq_mark} : i32
  %count = arith.subi %end, %start : index
  %size = hal.buffer_view.dim<%view : !hal.buffer_view>[0] : index
  %tokens = hal.tensor.import %tokens_view : !hal.buffer_view -> tensor<?xi32>{%seq}
  %outputs = hal.tensor.import %outputs_view : !hal.buffer_view -> tensor<${seq}xi32>
  %state = hal.tensor.import consume %view : !hal.buffer_view -> tensor<?xi8>{%size}
  %rows = util.call @rows_of(%tokens, %start, %count, %mark) : (tensor<?xi32>, index, index, i32) -> tensor<3x?xi32>
  %new, %after = util.call @run_successors(%rows, %state) : (tensor<3x?xi32>, tensor<?xi8>) -> (tensor<?xi32>, tensor<?xi8>)
  %blank = tensor.empty() : tensor<${seq}xi32>
  %all = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%outputs : tensor<${seq}xi32>) outs(%blank : tensor<${seq}xi32>) {
  ^position(%old: i32, %unused: i32):
    %at = linalg.index 0 : index
    %before = arith.cmpi slt, %at, %start : index
    %within = arith.cmpi slt, %at, %end : index
    %offset = arith.subi %at, %start : index
    %if_later = arith.select %within, %offset, %c0 : index
    %row = arith.select %before, %c0, %if_later : index
    %fresh = tensor.extract %new[%row] : tensor<?xi32>
    %later = arith.select %within, %fresh, %none : i32
    %output = arith.select %before, %old, %later : i32
    linalg.yield %output : i32
  } -> tensor<${seq}xi32>
  %all_view = hal.tensor.export %all : tensor<${seq}xi32> -> !hal.buffer_view
  %after_view = hal.tensor.export %after : tensor<?xi8>{%size} -> !hal.buffer_view
  util.return %all_view, %after_view : !hal.buffer_view, !hal.buffer_view
}

// Copy the recurrent state from one slot to the other.
util.func private @copy_recurrent(%from_slot: i32, %to_slot: i32, %view: !hal.buffer_view) -> !hal.buffer_view
    attributes {inlining_policy = #util.inline.never} {
  %no = arith.constant false
  %units = arith.constant ${recurrent_units} : i32
  %before = arith.constant ${recurrent_at} : i32
  %pool = util.call @pool_start(%no) : (i1) -> index
  %pool_i32 = arith.index_cast %pool : index to i32
  %first = arith.addi %pool_i32, %before : i32
  %from_offset = arith.muli %from_slot, %units : i32
  %to_offset = arith.muli %to_slot, %units : i32
  %from = arith.addi %first, %from_offset : i32
  %to = arith.addi %first, %to_offset : i32
  %size = hal.buffer_view.dim<%view : !hal.buffer_view>[0] : index
  %state = hal.tensor.import consume %view : !hal.buffer_view -> tensor<?xi8>{%size}
  %buffer = hal.buffer_view.buffer<%view : !hal.buffer_view> : !hal.buffer
  %source = hal.tensor.import %buffer : !hal.buffer -> tensor<?xi8>{%size}
  %after = util.call @run_copy_pages(%source, %from, %to, %units, %state) : (tensor<?xi8>, i32, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %after_view = hal.tensor.export %after : tensor<?xi8>{%size} -> !hal.buffer_view
  util.return %after_view : !hal.buffer_view
}

// Bring a recurrent state from its mark, or from nothing, to `length`, and mark it there.
util.func private @advance_recurrent(%from: index, %length: index, %tokens: !hal.buffer_view, %outputs: !hal.buffer_view, %state: !hal.buffer_view)
    -> (!hal.buffer_view, !hal.buffer_view) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %restored = util.call @copy_recurrent(%one, %zero, %state) : (i32, i32, !hal.buffer_view) -> !hal.buffer_view
  %behind = arith.cmpi ult, %from, %length : index
  %results:2 = scf.if %behind -> (!hal.buffer_view, !hal.buffer_view) {
    %computed:2 = util.call @compute(%from, %length, %tokens, %outputs, %restored) : ${compute}
    %marked = util.call @copy_recurrent(%zero, %one, %computed#1) : (i32, i32, !hal.buffer_view) -> !hal.buffer_view
    scf.yield %computed#0, %marked : !hal.buffer_view, !hal.buffer_view
  } else {
    scf.yield %outputs, %restored : !hal.buffer_view, !hal.buffer_view
  }
  util.return %results#0, %results#1 : !hal.buffer_view, !hal.buffer_view
}

// Tokens that no input has, no outputs, and an empty state. IREE 3.11 would lose one view that stood for two.
util.func private @nothing_kept() -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view) attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %slots = arith.constant ${slots} : index
  %seq = arith.constant ${seq} : index
  %no = arith.constant false
  %none = arith.constant ${no_token} : i32
  %lowest = arith.constant -2147483648 : i32
  %unseen = flow.tensor.splat %lowest : tensor<${seq}xi32>
  %blank = flow.tensor.splat %none : tensor<${seq}xi32>
  %state = util.call @fixed_state(%slots, %seq, %no, %no) : (index, index, i1, i1) -> tensor<?xi8>
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %unseen_view = hal.tensor.export %unseen : tensor<${seq}xi32> -> !hal.buffer_view
  %blank_view = hal.tensor.export %blank : tensor<${seq}xi32> -> !hal.buffer_view
  %view = hal.tensor.export %state : tensor<?xi8>{%size} -> !hal.buffer_view
  util.return %unseen_view, %blank_view, %view : !hal.buffer_view, !hal.buffer_view, !hal.buffer_view
}

util.func public @redecode_cached(%given: tensor<1x${seq}xi32>) -> tensor<${seq}xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %seq = arith.constant ${seq} : index
  %yes = arith.constant true
  %recurrent = arith.constant ${recurrent}
  %opened = util.global.load @has_state : i1
  %kept:3 = scf.if %opened -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view) {
    %tokens = util.global.load @kept_tokens : !hal.buffer_view
    %outputs = util.global.load @kept_outputs : !hal.buffer_view
    %state = util.global.load @kept_state : !hal.buffer_view
    scf.yield %tokens, %outputs, %state : !hal.buffer_view, !hal.buffer_view, !hal.buffer_view
  } else {
    %unseen, %blank, %state = util.call @nothing_kept() : () -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view)
    scf.yield %unseen, %blank, %state : !hal.buffer_view, !hal.buffer_view, !hal.buffer_view
  }
  %flat = flow.tensor.reshape %given : tensor<1x${seq}xi32> -> tensor<${seq}xi32>
  %key, %length = util.call @survey(%flat, %kept#0, %kept#1) : (tensor<${seq}xi32>, !hal.buffer_view, !hal.buffer_view) -> (index, index)
  %own = util.call @copy_of(%flat) : (tensor<${seq}xi32>) -> tensor<${seq}xi32>
  %own_view = hal.tensor.export %own : tensor<${seq}xi32> -> !hal.buffer_view

  %first = arith.shrui %key, %c1 : index
  %unchanged = arith.andi %key, %c1 : index
  %repeated = arith.muli %first, %unchanged : index
  %text = arith.maxui %length, %repeated : index
  %padded = arith.addi %text, %c1 : index
  %end = arith.minui %padded, %seq : index
  %last = arith.subi %end, %c1 : index
  %changed = arith.minui %first, %last : index
  %marked = util.global.load @marked : index
  %start, %outputs, %state = scf.if %recurrent -> (index, !hal.buffer_view, !hal.buffer_view) {
    %real = arith.minui %length, %last : index
    %intact = arith.minui %changed, %real : index
    %usable = arith.cmpi ule, %marked, %intact : index
    %from = arith.select %usable, %marked, %c0 : index
    %advanced:2 = util.call @advance_recurrent(%from, %real, %own_view, %kept#1, %kept#2) : ${compute}
    scf.yield %real, %advanced#0, %advanced#1 : index, !hal.buffer_view, !hal.buffer_view
  } else {
    scf.yield %changed, %kept#1, %kept#2 : index, !hal.buffer_view, !hal.buffer_view
  }
  %computed:2 = util.call @compute(%start, %end, %own_view, %outputs, %state) : ${compute}
  util.global.store %yes, @has_state : i1
  util.global.store %own_view, @kept_tokens : !hal.buffer_view
  util.global.store %computed#0, @kept_outputs : !hal.buffer_view
  util.global.store %computed#1, @kept_state : !hal.buffer_view
  util.global.store %start, @marked : index
  %result = hal.tensor.import %computed#0 : !hal.buffer_view -> tensor<${seq}xi32>
  util.return %result : tensor<${seq}xi32>
}

// The caller may write its next input into the same buffer. IREE would drop a plain copy.
util.func private @copy_of(%values: tensor<${seq}xi32>) -> tensor<${seq}xi32> {
  %zero = arith.constant 0 : i32
  %hidden = util.optimization_barrier %zero : i32
  %zeros = flow.tensor.splat %hidden : tensor<${seq}xi32>
  %copy = arith.addi %values, %zeros : tensor<${seq}xi32>
  util.return %copy : tensor<${seq}xi32>
}
