// The functions that `entry_points.py` builds on. Each loads its arguments into the state, runs kernels
// there in place, and copies its result out. `module.py` writes the functions that hold the kernels:
//   @run_few: some steps of up to 8 rows     @run_many: all ops but the head, for any number of rows
//   @head_logits, @pick_last, @pick_all: the head's logits, or its greedy choices
//
// IREE copies a tensor that two branches update, and the state is far too large for that. So no tensor
// passes through a branch: either a dispatch is given an empty grid, or the state travels as a buffer view.

util.global private @weights = #flow.parameter.named<"${scope}"::"${parameter}"> : ${weights}

// A lean state lacks the GEMMs' scratch.
util.func private @open(%slots: i32, %capacity: i32, %lean: i1) -> tensor<?xi8> {
  %c1 = arith.constant 1 : index
  %many = arith.constant 2048 : index
  %zero = arith.constant 0 : i8
  %scratch = arith.constant ${scratch_bytes} : index
  %gemm_scratch = arith.constant ${gemm_scratch_bytes} : index
  %position_bytes = arith.constant ${position_bytes} : index
  %slot_count = arith.index_cast %slots : i32 to index
  %positions = arith.index_cast %capacity : i32 to index
  %slot_bytes = arith.muli %positions, %position_bytes : index
  %cache_bytes = arith.muli %slot_count, %slot_bytes : index
  %lean_size = arith.addi %scratch, %cache_bytes : index
  %full_size = arith.addi %lean_size, %gemm_scratch : index
  %size = arith.select %lean, %lean_size, %full_size : index
  %lean_i32 = arith.extui %lean : i1 to i32
  %blank = flow.tensor.splat %zero : tensor<?xi8>{%size}
  %state = flow.dispatch @kernels::@open_state[%many, %c1](%blank, %capacity, %slots, %lean_i32) : (tensor<?xi8>{%size}, i32, i32, i32) -> %blank{%size}
  util.return %state : tensor<?xi8>
}

// `%ops` bounds the ops that will run.
util.func private @load(%blocks: index, %rows: tensor<3x?xi32>, %steps: i32, %ops: i32, %timed: i32, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %chunk = arith.constant ${chunk} : index
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %fits = arith.cmpi ult, %last, %chunk : index
  cf.assert %fits, "a call takes from 1 to ${chunk} rows"
  %count_i32 = arith.index_cast %count : index to i32
  %loaded = flow.dispatch @kernels::@load_rows[%blocks, %c1](%rows, %state, %count_i32, %steps, %ops, %timed)
      : (tensor<3x?xi32>{%count}, tensor<?xi8>{%size}, i32, i32, i32, i32) -> %state{%size}
  util.return %loaded : tensor<?xi8>
}

util.func private @is_few(%count: index) -> i1 {
  %batch = arith.constant ${max_batch} : index
  %few = arith.cmpi ule, %count, %batch : index
  util.return %few : i1
}

util.func private @step_many(%rows_view: !hal.buffer_view, %ops: i32, %timed: i32, %state_view: !hal.buffer_view) -> !hal.buffer_view
    attributes {inlining_policy = #util.inline.never} {
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %count = hal.buffer_view.dim<%rows_view : !hal.buffer_view>[1] : index
  %size = hal.buffer_view.dim<%state_view : !hal.buffer_view>[0] : index
  %rows = hal.tensor.import %rows_view : !hal.buffer_view -> tensor<3x?xi32>{%count}
  %state = hal.tensor.import %state_view : !hal.buffer_view -> tensor<?xi8>{%size}
  %loaded = util.call @load(%c1, %rows, %one, %ops, %timed, %state) : (index, tensor<3x?xi32>, i32, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %after = util.call @run_many(%count, %loaded) : (index, tensor<?xi8>) -> tensor<?xi8>
  %done = util.call @pick_last(%count, %after) : (index, tensor<?xi8>) -> tensor<?xi8>
  %view = hal.tensor.export %done : tensor<?xi8>{%size} -> !hal.buffer_view
  util.return %view : !hal.buffer_view
}

// One step, as far as `%ops`, and with the last row's greedy choice if that includes the head.
util.func private @step(%rows: tensor<3x?xi32>, %ops: i32, %timed: i32, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %few = util.call @is_few(%count) : (index) -> i1
  %rows_view = hal.tensor.export %rows : tensor<3x?xi32>{%count} -> !hal.buffer_view
  %state_view = hal.tensor.export %state : tensor<?xi8>{%size} -> !hal.buffer_view
  %view = scf.if %few -> !hal.buffer_view {
    scf.yield %state_view : !hal.buffer_view
  } else {
    %stepped = util.call @step_many(%rows_view, %ops, %timed, %state_view) : (!hal.buffer_view, i32, i32, !hal.buffer_view) -> !hal.buffer_view
    scf.yield %stepped : !hal.buffer_view
  }
  %before = hal.tensor.import %view : !hal.buffer_view -> tensor<?xi8>{%size}
  %blocks = arith.select %few, %c1, %c0 : index
  %loaded = util.call @load(%blocks, %rows, %one, %ops, %timed, %before) : (index, tensor<3x?xi32>, i32, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %done = util.call @run_few(%count, %one, %loaded) : (index, i32, tensor<?xi8>) -> tensor<?xi8>
  util.return %done : tensor<?xi8>
}

util.func private @run_new_state(%slots: i32) -> tensor<?xi8> {
  %context = arith.constant ${context} : i32
  %lean = arith.constant false
  %state = util.call @open(%slots, %context, %lean) : (i32, i32, i1) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_new_lean_state(%slots: i32) -> tensor<?xi8> {
  %context = arith.constant ${context} : i32
  %lean = arith.constant true
  %state = util.call @open(%slots, %context, %lean) : (i32, i32, i1) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_prefill(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %all = arith.constant ${ops} : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %last_i32 = arith.index_cast %last : index to i32
  %done = util.call @step(%rows, %all, %zero, %state) : (tensor<3x?xi32>, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %token = flow.dispatch @kernels::@report_tokens[%c1, %c1](%done, %one, %last_i32, %one) : (tensor<?xi8>{%size}, i32, i32, i32) -> tensor<1xi32>
  util.return %token, %done : tensor<1xi32>, tensor<?xi8>
}

util.func private @run_logits(%rows: tensor<3x?xi32>, %skip: i32, %state: tensor<?xi8>) -> (tensor<?x${vocab}xf32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %skipped = arith.index_cast %skip : i32 to index
  %some = arith.cmpi ult, %skipped, %count : index
  cf.assert %some, "logits cannot skip every row"
  %wanted = arith.subi %count, %skipped : index
  %before_head = arith.constant ${ops_before_head} : i32
  %done = util.call @step(%rows, %before_head, %zero, %state) : (tensor<3x?xi32>, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %logits, %after = util.call @head_logits(%count, %wanted, %skip, %done) : (index, index, i32, tensor<?xi8>) -> (tensor<?x${vocab}xf32>, tensor<?xi8>)
  util.return %logits, %after : tensor<?x${vocab}xf32>, tensor<?xi8>
}

util.func private @start_decoding(%rows: tensor<3x?xi32>, %steps: i32, %ops: i32, %stop: ${stop}, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %context = arith.constant ${context} : index
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %length = arith.index_cast %steps : i32 to index
  %last = arith.subi %length, %c1 : index
  %short = arith.cmpi ult, %last, %context : index
  %few = util.call @is_few(%count) : (index) -> i1
  %runnable = arith.andi %short, %few : i1
  cf.assert %runnable, "decode takes from 1 to ${context} steps of at most ${max_batch} rows"
  %loaded = util.call @load(%c1, %rows, %steps, %ops, %zero, %state) : (index, tensor<3x?xi32>, i32, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %ready = flow.dispatch @kernels::@load_stop[%c1, %c1](%stop, %loaded) : (${stop}, tensor<?xi8>{%size}) -> %loaded{%size}
  util.return %ready : tensor<?xi8>
}

util.func private @decoded(%count: index, %steps: i32, %state: tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count_i32 = arith.index_cast %count : index to i32
  %length = arith.index_cast %steps : i32 to index
  %tokens = flow.dispatch @kernels::@report_tokens[%c1, %c1](%state, %steps, %zero, %count_i32) : (tensor<?xi8>{%size}, i32, i32, i32) -> tensor<?x?xi32>{%length, %count}
  %taken = flow.dispatch @kernels::@report_steps[%c1, %c1](%state) : (tensor<?xi8>{%size}) -> tensor<1xi32>
  util.return %tokens, %taken : tensor<?x?xi32>, tensor<1xi32>
}

util.func private @run_decode(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %state: tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %all = arith.constant ${ops} : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %ready = util.call @start_decoding(%rows, %steps, %all, %stop, %state) : (tensor<3x?xi32>, i32, i32, ${stop}, tensor<?xi8>) -> tensor<?xi8>
  %done = util.call @run_few(%count, %steps, %ready) : (index, i32, tensor<?xi8>) -> tensor<?xi8>
  %tokens, %taken = util.call @decoded(%count, %steps, %done) : (index, i32, tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>)
  util.return %tokens, %taken, %done : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_residual(%rows: tensor<3x?xi32>, %ops: i32, %state: tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %done = util.call @step(%rows, %ops, %zero, %state) : (tensor<3x?xi32>, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %stream = flow.dispatch @kernels::@report_residual[%c1, %count](%done) : (tensor<?xi8>{%size}) -> tensor<?x${width}xf32>{%count}
  util.return %stream, %done : tensor<?x${width}xf32>, tensor<?xi8>
}

util.func private @run_profile(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<${ops}xi64>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %all = arith.constant ${ops} : i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %done = util.call @step(%rows, %all, %one, %state) : (tensor<3x?xi32>, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %clocks = flow.dispatch @kernels::@report_clocks[%c1, %c1](%done) : (tensor<?xi8>{%size}) -> tensor<${ops}xi64>
  util.return %clocks, %done : tensor<${ops}xi64>, tensor<?xi8>
}

util.func private @run_redecode(%rows: tensor<3x${seq}xi32>) -> tensor<${seq}xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %all = arith.constant ${ops} : i32
  %count = arith.constant ${seq} : index
  %seq = arith.constant ${seq} : i32
  %lean = arith.constant false
  %state = util.call @open(%one, %seq, %lean) : (i32, i32, i1) -> tensor<?xi8>
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %any = flow.tensor.reshape %rows : tensor<3x${seq}xi32> -> tensor<3x?xi32>{%count}
  %loaded = util.call @load(%c1, %any, %one, %all, %zero, %state) : (index, tensor<3x?xi32>, i32, i32, i32, tensor<?xi8>) -> tensor<?xi8>
  %after = util.call @run_many(%count, %loaded) : (index, tensor<?xi8>) -> tensor<?xi8>
  %done = util.call @pick_all(%count, %after) : (index, tensor<?xi8>) -> tensor<?xi8>
  %tokens = flow.dispatch @kernels::@report_tokens[%c1, %c1](%done, %one, %zero, %seq) : (tensor<?xi8>{%size}, i32, i32, i32) -> tensor<${seq}xi32>
  util.return %tokens : tensor<${seq}xi32>
}
