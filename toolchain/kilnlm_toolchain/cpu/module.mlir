#layout = ${layout}

hal.executable.source private @kernels {
  hal.executable.export public @forward ordinal(0) layout(#layout)
      count(%device: !hal.device, %workers: index) -> (index, index, index) {
    %c1 = arith.constant 1 : index
    hal.return %workers, %c1, %c1 : index, index, index
  }
  builtin.module {
${kernels}
    func.func private @worker(${parameters}, %written: memref<i8>, %offset: index, %stride: index) {
      llvm.call @${run}(${arguments}) : (${types}) -> ()
      return
    }
    // IREE walks plain calls from an export, and takes a function that it meets twice for recursion.
    // It makes a call of a microkernel only after that. This global keeps `worker` alive until then.
    llvm.mlir.global internal constant @keep(0 : i8) {keeps = @worker} : i8
    func.func @forward() {
      ${entry}
      iree_codegen.ukernel.generic "worker" ins(${arguments} : ${types}) outs(%out_memref : memref<1xi8>)
      return
    }
  }
}

util.global private @weights = #flow.parameter.named<"${scope}"::"${parameter}"> : ${weights}

// One workgroup for each of the runtime's threads.
util.global private @workers : index
util.initializer {
  %c0 = arith.constant 0 : index
  %most = arith.constant ${max_threads} : index
  %device = hal.devices.get %c0 : !hal.device
  %known, %threads = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64
  %count = arith.index_cast %threads : i64 to index
  %workers = arith.minui %count, %most : index
  util.global.store %workers, @workers : index
  util.return
}

util.func private @state_with(%cache_bytes: index) -> tensor<?xi8> {
  %shared = arith.constant ${shared_bytes} : index
  %each = arith.constant ${private_bytes} : index
  %workers = util.global.load @workers : index
  %private = arith.muli %workers, %each : index
  %scratch = arith.addi %shared, %private : index
  %size = arith.addi %scratch, %cache_bytes : index
  %state = flow.tensor.empty : tensor<?xi8>{%size}
  util.return %state : tensor<?xi8>
}

util.func private @count_of(%rows: tensor<3x?xi32>, %most: index) -> index {
  %c1 = arith.constant 1 : index
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %fits = arith.cmpi ult, %last, %most : index
  cf.assert %fits, "a call takes 1 to ${chunk} rows, and decode 1 to ${max_batch}"
  util.return %count : index
}

// The one dispatch. `words` is the size of its output, in 32-bit words.
util.func private @dispatch(%rows: tensor<3x?xi32>, %stop: ${stop}, %records: tensor<?x?xi32>, %state: tensor<?xi8>,
    %words: index, %output: i32, %first: index, %steps: i32, %ops: i32, %capacity: i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %chunk = arith.constant ${chunk} : index
  %count = util.call @count_of(%rows, %chunk) : (tensor<3x?xi32>, index) -> index
  %some = arith.cmpi ult, %first, %count : index
  cf.assert %some, "at least one row must be left after those that are skipped"
  %count_i32 = arith.index_cast %count : index to i32
  %first_i32 = arith.index_cast %first : index to i32
  %c1 = arith.constant 1 : index
  %record_count = tensor.dim %records, %c0 : tensor<?x?xi32>
  %record_words = tensor.dim %records, %c1 : tensor<?x?xi32>
  %record_words_i32 = arith.index_cast %record_words : index to i32
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %workers = util.global.load @workers : index
  %weights = util.global.load @weights : ${weights}
  %counters = flow.tensor.splat %zero : ${counters}
  %spent, %after, %out, %taken = flow.dispatch @kernels::@forward[%workers](
      %output, %count_i32, %first_i32, %steps, %ops, %capacity, %record_words_i32,
      %weights, %rows, %stop, %records, %counters, %state)
      : (i32, i32, i32, i32, i32, i32, i32, ${weights}, tensor<3x?xi32>{%count}, ${stop},
         tensor<?x?xi32>{%record_count, %record_words}, ${counters}, tensor<?xi8>{%size})
      -> (%counters, %state{%size}, tensor<?xi32>{%words}, tensor<1xi32>)
  util.return %out, %taken, %after : tensor<?xi32>, tensor<1xi32>, tensor<?xi8>
}

// Stands in for the records of a call that does not sample.
util.func private @no_records() -> tensor<?x?xi32> {
  %c1 = arith.constant 1 : index
  %none = arith.constant dense<[[0, 1]]> : tensor<1x2xi32>
  %c2 = arith.constant 2 : index
  %records = flow.tensor.reshape %none : tensor<1x2xi32> -> tensor<?x?xi32>{%c1, %c2}
  util.return %records : tensor<?x?xi32>
}

// One step, with nothing to stop at.
util.func private @step(%rows: tensor<3x?xi32>, %state: tensor<?xi8>, %words: index,
    %output: i32, %first: index, %ops: i32, %capacity: i32) -> (tensor<?xi32>, tensor<?xi8>) {
  %one = arith.constant 1 : i32
  %stop = arith.constant dense<-1> : ${stop}
  %records = util.call @no_records() : () -> tensor<?x?xi32>
  %out, %taken, %after = util.call @dispatch(%rows, %stop, %records, %state, %words, %output, %first, %one, %ops, %capacity)
      : (tensor<3x?xi32>, ${stop}, tensor<?x?xi32>, tensor<?xi8>, index, i32, index, i32, i32, i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>)
  util.return %out, %after : tensor<?xi32>, tensor<?xi8>
}

util.func private @run_new_state(%slots: i32) -> tensor<?xi8> {
  %each = arith.constant ${slot_bytes} : index
  %count = arith.index_cast %slots : i32 to index
  %bytes = arith.muli %count, %each : index
  %state = util.call @state_with(%bytes) : (index) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_redecode(%rows: tensor<3x${seq}xi32>) -> tensor<${seq}xi32> {
  %c0 = arith.constant 0 : index
  %seq = arith.constant ${seq} : index
  %bytes = arith.constant ${seq_bytes} : index
  %output = arith.constant ${tokens} : i32
  %ops = arith.constant ${ops} : i32
  %capacity = arith.constant ${seq_capacity} : i32
  %any = flow.tensor.reshape %rows : tensor<3x${seq}xi32> -> tensor<3x?xi32>{%seq}
  %state = util.call @state_with(%bytes) : (index) -> tensor<?xi8>
  %out, %after = util.call @step(%any, %state, %seq, %output, %c0, %ops, %capacity)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, index, i32, i32) -> (tensor<?xi32>, tensor<?xi8>)
  %tokens = flow.tensor.reshape %out : tensor<?xi32>{%seq} -> tensor<${seq}xi32>
  util.return %tokens : tensor<${seq}xi32>
}

// A step whose output is of the last row only.
util.func private @step_to_last(%rows: tensor<3x?xi32>, %state: tensor<?xi8>, %words: index, %output: i32)
    -> (tensor<?xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %ops = arith.constant ${ops} : i32
  %capacity = arith.constant ${capacity} : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %out, %after = util.call @step(%rows, %state, %words, %output, %last, %ops, %capacity)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, index, i32, i32) -> (tensor<?xi32>, tensor<?xi8>)
  util.return %out, %after : tensor<?xi32>, tensor<?xi8>
}

util.func private @run_prefill(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<1xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %output = arith.constant ${tokens} : i32
  %out, %after = util.call @step_to_last(%rows, %state, %c1, %output)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32) -> (tensor<?xi32>, tensor<?xi8>)
  %token = flow.tensor.reshape %out : tensor<?xi32>{%c1} -> tensor<1xi32>
  util.return %token, %after : tensor<1xi32>, tensor<?xi8>
}

util.func private @run_profile(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<${ops}xi64>, tensor<?xi8>) {
  %ops = arith.constant ${ops} : index
  %words = arith.addi %ops, %ops : index
  %output = arith.constant ${ticks} : i32
  %out, %after = util.call @step_to_last(%rows, %state, %words, %output)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32) -> (tensor<?xi32>, tensor<?xi8>)
  %ticks = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<${ops}xi64>
  util.return %ticks, %after : tensor<${ops}xi64>, tensor<?xi8>
}

util.func private @run_logits(%rows: tensor<3x?xi32>, %skip: i32, %state: tensor<?xi8>)
    -> (tensor<?x${vocab}xf32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %vocab = arith.constant ${vocab} : index
  %output = arith.constant ${logits} : i32
  %ops = arith.constant ${ops} : i32
  %capacity = arith.constant ${capacity} : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %first = arith.index_cast %skip : i32 to index
  %kept = arith.subi %count, %first : index
  %words = arith.muli %kept, %vocab : index
  %out, %after = util.call @step(%rows, %state, %words, %output, %first, %ops, %capacity)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, index, i32, i32) -> (tensor<?xi32>, tensor<?xi8>)
  %logits = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<?x${vocab}xf32>{%kept}
  util.return %logits, %after : tensor<?x${vocab}xf32>, tensor<?xi8>
}

util.func private @run_residual(%rows: tensor<3x?xi32>, %ops: i32, %state: tensor<?xi8>)
    -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %width = arith.constant ${width} : index
  %output = arith.constant ${residual} : i32
  %capacity = arith.constant ${capacity} : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %words = arith.muli %count, %width : index
  %out, %after = util.call @step(%rows, %state, %words, %output, %c0, %ops, %capacity)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, index, i32, i32) -> (tensor<?xi32>, tensor<?xi8>)
  %stream = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<?x${width}xf32>{%count}
  util.return %stream, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

util.func private @steps(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %records: tensor<?x?xi32>,
    %state: tensor<?xi8>, %output: i32) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %batch = arith.constant ${max_batch} : index
  %ops = arith.constant ${ops} : i32
  %capacity = arith.constant ${capacity} : i32
  %count = util.call @count_of(%rows, %batch) : (tensor<3x?xi32>, index) -> index
  %length = arith.index_cast %steps : i32 to index
  %words = arith.muli %length, %count : index
  %out, %taken, %after = util.call @dispatch(%rows, %stop, %records, %state, %words, %output, %c0, %steps, %ops, %capacity)
      : (tensor<3x?xi32>, ${stop}, tensor<?x?xi32>, tensor<?xi8>, index, i32, index, i32, i32, i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>)
  %tokens = flow.tensor.reshape %out : tensor<?xi32>{%words} -> tensor<?x?xi32>{%length, %count}
  util.return %tokens, %taken, %after : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_decode(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %state: tensor<?xi8>)
    -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %output = arith.constant ${tokens} : i32
  %records = util.call @no_records() : () -> tensor<?x?xi32>
  %tokens, %taken, %after = util.call @steps(%rows, %steps, %stop, %records, %state, %output)
      : (tensor<3x?xi32>, i32, ${stop}, tensor<?x?xi32>, tensor<?xi8>, i32) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  util.return %tokens, %taken, %after : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_sample(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %records: tensor<?x?xi32>,
    %state: tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %output = arith.constant ${samples} : i32
  %tokens, %taken, %after = util.call @steps(%rows, %steps, %stop, %records, %state, %output)
      : (tensor<3x?xi32>, i32, ${stop}, tensor<?x?xi32>, tensor<?xi8>, i32) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  util.return %tokens, %taken, %after : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

