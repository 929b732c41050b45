// One dispatch for each stage of each op. Rounds after the last one are dispatched too, and return at once.

util.func private @one_round(%one: index, %few: index, %many: index, %round: i32, %records_view: !hal.buffer_view,
    %masks_view: !hal.buffer_view, %state_view: !hal.buffer_view, %out_view: !hal.buffer_view) -> (!hal.buffer_view, !hal.buffer_view)
    attributes {inlining_policy = #util.inline.never} {
  %step = arith.constant 1 : i32
  %next = arith.addi %round, %step : i32
  %record_lines = hal.buffer_view.dim<%records_view : !hal.buffer_view>[0] : index
  %record_width = hal.buffer_view.dim<%records_view : !hal.buffer_view>[1] : index
  %mask_lines = hal.buffer_view.dim<%masks_view : !hal.buffer_view>[0] : index
  %mask_width = hal.buffer_view.dim<%masks_view : !hal.buffer_view>[1] : index
  %size = hal.buffer_view.dim<%state_view : !hal.buffer_view>[0] : index
  %words = hal.buffer_view.dim<%out_view : !hal.buffer_view>[0] : index
  %records = hal.tensor.import %records_view : !hal.buffer_view -> tensor<?x?xi32>{%record_lines, %record_width}
  %masks = hal.tensor.import %masks_view : !hal.buffer_view -> tensor<?x?xi32>{%mask_lines, %mask_width}
  %state = hal.tensor.import %state_view : !hal.buffer_view -> tensor<?xi8>{%size}
  %out = hal.tensor.import %out_view : !hal.buffer_view -> tensor<?xi32>{%words}
  %after, %written = util.call @launch(%one, %few, %many, %round, %next, %records, %masks, %state, %out)
      : (index, index, index, i32, i32, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?xi8>, tensor<?xi32>) -> (tensor<?xi8>, tensor<?xi32>)
  %after_view = hal.tensor.export %after : tensor<?xi8>{%size} -> !hal.buffer_view
  %written_view = hal.tensor.export %written : tensor<?xi32>{%words} -> !hal.buffer_view
  util.return %after_view, %written_view : !hal.buffer_view, !hal.buffer_view
}

util.func private @run_steps(%may_be_one: index, %may_be_few: index, %steps: i32, %turns: tensor<1xi32>,
    %records: tensor<?x?xi32>, %masks: tensor<?x?xi32>, %state: tensor<?xi8>, %out: tensor<?xi32>) -> (tensor<?xi8>, tensor<?xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %step = arith.constant 1 : i32
  %turn_count = flow.tensor.load %turns[%c0] : tensor<1xi32>
  %is_many = arith.cmpi eq, %turn_count, %zero : i32
  %each_step = arith.maxui %turn_count, %step : i32
  %rounds = arith.muli %steps, %each_step : i32
  %one = arith.select %is_many, %c0, %may_be_one : index
  %few = arith.select %is_many, %c0, %may_be_few : index
  %many = arith.select %is_many, %c1, %c0 : index
  %record_lines = tensor.dim %records, %c0 : tensor<?x?xi32>
  %record_width = tensor.dim %records, %c1 : tensor<?x?xi32>
  %mask_lines = tensor.dim %masks, %c0 : tensor<?x?xi32>
  %mask_width = tensor.dim %masks, %c1 : tensor<?x?xi32>
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %words = tensor.dim %out, %c0 : tensor<?xi32>
  %records_view = hal.tensor.export %records : tensor<?x?xi32>{%record_lines, %record_width} -> !hal.buffer_view
  %masks_view = hal.tensor.export %masks : tensor<?x?xi32>{%mask_lines, %mask_width} -> !hal.buffer_view
  %first_state = hal.tensor.export %state : tensor<?xi8>{%size} -> !hal.buffer_view
  %first_out = hal.tensor.export %out : tensor<?xi32>{%words} -> !hal.buffer_view
  cf.br ^next(%zero, %first_state, %first_out : i32, !hal.buffer_view, !hal.buffer_view)

^next(%round: i32, %state_view: !hal.buffer_view, %out_view: !hal.buffer_view):
  %after_view, %written_view = util.call @one_round(%one, %few, %many, %round, %records_view, %masks_view, %state_view, %out_view)
      : (index, index, index, i32, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view) -> (!hal.buffer_view, !hal.buffer_view)
  %done = arith.addi %round, %step : i32
  %more = arith.cmpi ult, %done, %rounds : i32
  cf.cond_br %more, ^next(%done, %after_view, %written_view : i32, !hal.buffer_view, !hal.buffer_view), ^end

^end:
  %after = hal.tensor.import %after_view : !hal.buffer_view -> tensor<?xi8>{%size}
  %written = hal.tensor.import %written_view : !hal.buffer_view -> tensor<?xi32>{%words}
  util.return %after, %written : tensor<?xi8>, tensor<?xi32>
}
