util.func private @scratch_end(%lean: i1) -> index {
  %end = arith.constant ${paging_bytes} : index
  util.return %end : index
}

util.func private @open(%lean: i1, %state: tensor<?xi8>) -> tensor<?xi8> {
  util.return %state : tensor<?xi8>
}

// A step's results if one of its rows is bad.
util.func private @refusal(%count: index) -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view) attributes {inlining_policy = #util.inline.never} {
  %token = arith.constant ${bad_row} : i32
  %bits = arith.bitcast %token : i32 to f32
  %logits = flow.tensor.splat %bits : tensor<?x${vocab}xf32>{%count}
  %tokens = flow.tensor.splat %token : tensor<?xi32>{%count}
  %stream = flow.tensor.splat %bits : tensor<?x${width}xf32>{%count}
  %logits_view = hal.tensor.export %logits : tensor<?x${vocab}xf32>{%count} -> !hal.buffer_view
  %tokens_view = hal.tensor.export %tokens : tensor<?xi32>{%count} -> !hal.buffer_view
  %stream_view = hal.tensor.export %stream : tensor<?x${width}xf32>{%count} -> !hal.buffer_view
  util.return %logits_view, %tokens_view, %stream_view : !hal.buffer_view, !hal.buffer_view, !hal.buffer_view
}

util.func private @step(%rows: !hal.buffer_view, %first: index, %state: !hal.buffer_view)
    -> (${views}) attributes {inlining_policy = #util.inline.never} {
  %c1 = arith.constant 1 : index
  %count = hal.buffer_view.dim<%rows : !hal.buffer_view>[1] : index
  %some = arith.cmpi ult, %first, %count : index
  cf.assert %some, "at least one row must be left after those that are skipped"
  %single = arith.cmpi eq, %count, %c1 : index
  %results:4 = scf.if %single -> (${views}) {
    %one:4 = util.call @step_one(%rows, %first, %state) : ${step}
    scf.yield %one#0, %one#1, %one#2, %one#3 : ${views}
  } else {
    %many:4 = util.call @step_many(%rows, %first, %state) : ${step}
    scf.yield %many#0, %many#1, %many#2, %many#3 : ${views}
  }
  util.return %results#0, %results#1, %results#2, %results#3 : ${views}
}

util.func private @step_on_tensors(%rows: tensor<3x?xi32>, %first: index, %state: tensor<?xi8>)
    -> (tensor<?x${vocab}xf32>, tensor<?xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %bytes = tensor.dim %state, %c0 : tensor<?xi8>
  %kept = arith.subi %count, %first : index
  %rows_view = hal.tensor.export %rows : tensor<3x?xi32>{%count} -> !hal.buffer_view
  %state_view = hal.tensor.export %state : tensor<?xi8>{%bytes} -> !hal.buffer_view
  %views:4 = util.call @step(%rows_view, %first, %state_view) : ${step}
  %logits = hal.tensor.import %views#0 : !hal.buffer_view -> tensor<?x${vocab}xf32>{%kept}
  %tokens = hal.tensor.import %views#1 : !hal.buffer_view -> tensor<?xi32>{%kept}
  %after = hal.tensor.import consume %views#3 : !hal.buffer_view -> tensor<?xi8>{%bytes}
  util.return %logits, %tokens, %after : tensor<?x${vocab}xf32>, tensor<?xi32>, tensor<?xi8>
}

util.func private @run_hidden(%rows: tensor<3x?xi32>, %skip: i32, %state: tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = arith.index_cast %skip : i32 to index
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %bytes = tensor.dim %state, %c0 : tensor<?xi8>
  %kept = arith.subi %count, %first : index
  %rows_view = hal.tensor.export %rows : tensor<3x?xi32>{%count} -> !hal.buffer_view
  %state_view = hal.tensor.export %state : tensor<?xi8>{%bytes} -> !hal.buffer_view
  %views:4 = util.call @step(%rows_view, %first, %state_view) : ${step}
  %stream = hal.tensor.import %views#2 : !hal.buffer_view -> tensor<?x${width}xf32>{%kept}
  %hidden = util.call @normalise(%stream) : (tensor<?x${width}xf32>) -> tensor<?x${width}xf32>
  %after = hal.tensor.import consume %views#3 : !hal.buffer_view -> tensor<?xi8>{%bytes}
  util.return %hidden, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

util.func private @run_logits(%rows: tensor<3x?xi32>, %skip: i32, %state: tensor<?xi8>)
    -> (tensor<?x${vocab}xf32>, tensor<?xi8>) {
  %first = arith.index_cast %skip : i32 to index
  %logits, %best, %after = util.call @step_on_tensors(%rows, %first, %state) : ${step_on_tensors}
  util.return %logits, %after : tensor<?x${vocab}xf32>, tensor<?xi8>
}

util.func private @run_prefill(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<1xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %logits, %best, %after = util.call @step_on_tensors(%rows, %last, %state) : ${step_on_tensors}
  %token = flow.tensor.reshape %best : tensor<?xi32>{%c1} -> tensor<1xi32>
  util.return %token, %after : tensor<1xi32>, tensor<?xi8>
}

// Note a step's tokens in line `index` of `all`. Returns that, the next rows, and whether to go on.
util.func private @record(%best_view: !hal.buffer_view, %rows_view: !hal.buffer_view, %stop_view: !hal.buffer_view,
    %all_view: !hal.buffer_view, %index: index) -> (!hal.buffer_view, !hal.buffer_view, i1)
    attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %length = hal.buffer_view.dim<%all_view : !hal.buffer_view>[0] : index
  %count = hal.buffer_view.dim<%all_view : !hal.buffer_view>[1] : index
  %best = hal.tensor.import %best_view : !hal.buffer_view -> tensor<?xi32>{%count}
  %rows = hal.tensor.import %rows_view : !hal.buffer_view -> tensor<3x?xi32>{%count}
  %stop = hal.tensor.import %stop_view : !hal.buffer_view -> ${stop}
  %all = hal.tensor.import consume %all_view : !hal.buffer_view -> tensor<?x?xi32>{%length, %count}
  %line = flow.tensor.reshape %best : tensor<?xi32>{%count} -> tensor<1x?xi32>{%count}
  %noted = flow.tensor.update %line, %all[%index, %c0] : tensor<1x?xi32>{%count} -> %all as tensor<?x?xi32>{%length, %count}
  %next, %ended = util.call @advance(%rows, %best, %stop) : (tensor<3x?xi32>, tensor<?xi32>, ${stop}) -> (tensor<3x?xi32>, tensor<1xi32>)
  %flag = flow.tensor.load %ended[%c0] : tensor<1xi32>
  %open = arith.cmpi eq, %flag, %zero : i32
  %noted_view = hal.tensor.export %noted : tensor<?x?xi32>{%length, %count} -> !hal.buffer_view
  %next_view = hal.tensor.export %next : tensor<3x?xi32>{%count} -> !hal.buffer_view
  util.return %noted_view, %next_view, %open : !hal.buffer_view, !hal.buffer_view, i1
}

util.func private @run_decode(%start: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %before: tensor<?xi8>)
    -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %none = arith.constant ${no_token} : i32
  %count = tensor.dim %start, %c1 : tensor<3x?xi32>
  %bytes = tensor.dim %before, %c0 : tensor<?xi8>
  %length = arith.index_cast %steps : i32 to index
  %blank = flow.tensor.splat %none : tensor<?x?xi32>{%length, %count}
  %blank_view = hal.tensor.export %blank : tensor<?x?xi32>{%length, %count} -> !hal.buffer_view
  %start_view = hal.tensor.export %start : tensor<3x?xi32>{%count} -> !hal.buffer_view
  %stop_view = hal.tensor.export %stop : ${stop} -> !hal.buffer_view
  %before_view = hal.tensor.export %before : tensor<?xi8>{%bytes} -> !hal.buffer_view
  %last:4 = scf.while (%index = %c0, %all = %blank_view, %rows = %start_view, %state = %before_view) : (${carried}) -> (${carried}) {
    %logits, %best, %stream, %after = util.call @step(%rows, %c0, %state) : ${step}
    %noted, %next, %open = util.call @record(%best, %rows, %stop_view, %all, %index)
        : (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, index) -> (!hal.buffer_view, !hal.buffer_view, i1)
    %taken = arith.addi %index, %c1 : index
    %more = arith.cmpi slt, %taken, %length : index
    %again = arith.andi %open, %more : i1
    scf.condition(%again) %taken, %noted, %next, %after : ${carried}
  } do {
  ^again(%index: index, %all: !hal.buffer_view, %rows: !hal.buffer_view, %state: !hal.buffer_view):
    scf.yield %index, %all, %rows, %state : ${carried}
  }
  %tokens = hal.tensor.import %last#1 : !hal.buffer_view -> tensor<?x?xi32>{%length, %count}
  %taken_i32 = arith.index_cast %last#0 : index to i32
  %taken = flow.tensor.splat %taken_i32 : tensor<1xi32>
  %updated = hal.tensor.import consume %last#3 : !hal.buffer_view -> tensor<?xi8>{%bytes}
  util.return %tokens, %taken, %updated : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_successors(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<?xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %logits, %best, %after = util.call @step_on_tensors(%rows, %c0, %state) : ${step_on_tensors}
  util.return %best, %after : tensor<?xi32>, tensor<?xi8>
}
