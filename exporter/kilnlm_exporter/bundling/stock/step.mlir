// One step for ${count} rows. Returns the logits, greedy tokens and residual stream of those from `first` on, and the state.
// It is compiled once for all entry points. Tensors cannot cross such a call: IREE would copy the cache.
util.func private @step_${name}(%rows_view: !hal.buffer_view, %first: index, %state_view: !hal.buffer_view)
    -> (${views}) attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %width = arith.constant ${width} : index
  %zero = arith.constant 0 : i32
  %granule = arith.constant ${granule} : index
  %count = hal.buffer_view.dim<%rows_view : !hal.buffer_view>[1] : index
  %bytes = hal.buffer_view.dim<%state_view : !hal.buffer_view>[0] : index
  %kept = arith.subi %count, %first : index
  %rows = hal.tensor.import %rows_view : !hal.buffer_view -> tensor<3x${count}xi32>${all}
  %buffer = hal.buffer_view.buffer<%state_view : !hal.buffer_view> : !hal.buffer
  %paging = hal.tensor.import %buffer : !hal.buffer -> ${paging}

  // Only the places in use are read, so their count has to come back from the device.
  %extent = util.call @extent_${name}(%rows, %paging) : (tensor<3x${count}xi32>, ${paging}) -> tensor<1xi32>
  %places_i32 = flow.tensor.load %extent[%c0] : tensor<1xi32>
  %bad = arith.cmpi sle, %places_i32, %zero : i32
  cf.cond_br %bad, ^refuse, ^run

^refuse:
  %refusal:3 = util.call @refusal(%kept) : (index) -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view)
  util.return %refusal#0, %refusal#1, %refusal#2, %state_view : ${views}

^run:
  %granules = arith.divui %bytes, %granule : index
  %state = hal.tensor.import consume %state_view : !hal.buffer_view -> tensor<?xi8>{%bytes}
  %cache = flow.tensor.bitcast %state : tensor<?xi8>{%bytes} -> ${cache}{%granules}
  %places = arith.index_cast %places_i32 : i32 to index
  %blank = flow.tensor.empty : tensor<?xi32>{%places}
  %x, %after = util.call @layers_${name}(%rows, %paging, %blank, %cache)
      : (tensor<3x${count}xi32>, ${paging}, tensor<?xi32>, ${cache}) -> (tensor<${count}x${width}xf32>, ${cache})
  %last = flow.tensor.slice %x[%first, %c0 for %kept, %width]
      : tensor<${count}x${width}xf32>${all} -> tensor<${count}x${width}xf32>${kept}
  %logits, %tokens = util.call @head_${name}(%last)
      : (tensor<${count}x${width}xf32>) -> (tensor<${count}x${vocab}xf32>, tensor<${count}xi32>)

  %updated = flow.tensor.bitcast %after : ${cache}{%granules} -> tensor<?xi8>{%bytes}
  %logits_view = hal.tensor.export %logits : tensor<${count}x${vocab}xf32>${kept} -> !hal.buffer_view
  %tokens_view = hal.tensor.export %tokens : tensor<${count}xi32>${kept} -> !hal.buffer_view
  %stream_view = hal.tensor.export %last : tensor<${count}x${width}xf32>${kept} -> !hal.buffer_view
  %updated_view = hal.tensor.export %updated : tensor<?xi8>{%bytes} -> !hal.buffer_view
  util.return %logits_view, %tokens_view, %stream_view, %updated_view : ${views}
}

