// What `entry_points.py` builds on.

util.func private @scratch_end(%lean: i1) -> index {
  %end = arith.constant ${scratch_end} : index
  util.return %end : index
}

util.func private @open(%lean: i1, %state: tensor<?xi8>) -> tensor<?xi8> {
  util.return %state : tensor<?xi8>
}

// All turns of a call, with the next always submitted while one runs. Returns the arithmetic that its rows name, if that needs other kernels.
util.func private @attempt(%rows: !hal.buffer, %stop: !hal.buffer, %records: !hal.buffer, %masks: !hal.buffer, %state: !hal.buffer, %out: !hal.buffer,
    %arithmetic: i32, %count: i32, %out_words: i32, %output: i32, %skip: i32, %steps: i32, %ops: i32, %record_words: i32, %mask_words: i32, %words: i32)
    -> i32 attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %no = arith.constant false
  %direct_rows = arith.constant ${direct_rows} : i32
  %own_ops = arith.constant ${ops} : index
  %all_ops = arith.constant ${all_ops} : index
  %done_word = arith.constant ${call_done} : index
  %arithmetic_word = arith.constant ${call_arithmetic} : index
  %ticks = arith.constant ${ticks} : i32
  %timed = arith.cmpi ne, %output, %ticks : i32
  cf.assert %timed, "Vulkan's shaders have no clock, so there is no profile"
  %wanted = arith.subi %count, %skip : i32
  %call = util.list.construct [%output : i32, %count : i32, %skip : i32, %wanted : i32, %steps : i32, %ops : i32, %record_words : i32, %mask_words : i32, %words : i32, %out_words : i32, %zero : i32, %zero : i32, %arithmetic : i32, %zero : i32, %one : i32] : !util.list<i32>
  %bound = util.call @announce(%call, %rows, %stop, %records, %masks, %state, %out)
      : (!util.list<i32>, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer) -> !util.list<!hal.buffer>

  // The head of a seeded request's prompt is that of its answer.
  %fastest = arith.cmpi eq, %arithmetic, %zero : i32
  %as_prompt = arith.cmpi eq, %arithmetic, %one : i32
  %many = arith.cmpi ugt, %count, %direct_rows : i32
  %many_wanted = arith.cmpi ugt, %wanted, %direct_rows : i32
  %prompt = arith.select %fastest, %many, %as_prompt : i1
  %prompt_head = arith.andi %fastest, %many_wanted : i1
  %body = util.call @shape(%count, %prompt) : (i32, i1) -> index
  %tail = util.call @shape(%wanted, %prompt_head) : (i32, i1) -> index

  %residual = arith.constant ${residual} : i32
  %hidden = arith.constant ${hidden} : i32
  %drafts = arith.constant ${drafts} : i32
  %rounds = arith.constant ${rounds} : i32
  %ending = arith.constant ${stage_end} : index
  %of_stream = arith.constant ${stage_residual} : index
  %of_hidden = arith.constant ${stage_hidden} : index
  %is_residual = arith.cmpi eq, %output, %residual : i32
  %is_hidden = arith.cmpi eq, %output, %hidden : i32
  %has_drafts = arith.cmpi uge, %output, %drafts : i32
  %in_rounds = arith.cmpi eq, %output, %rounds : i32
  %otherwise = arith.select %is_hidden, %of_hidden, %ending : index
  %closing = arith.select %is_residual, %of_stream, %otherwise : index
  %headless = arith.ori %is_residual, %is_hidden : i1
  %asked_ops = arith.index_castui %ops : i32 to index
  %before_head = affine.apply affine_map<()[n] -> (n - 1)>()[%own_ops]
  %fewer = arith.minui %asked_ops, %before_head : index
  %own_end = arith.select %headless, %fewer, %own_ops : index
  %parts = arith.select %in_rounds, %count, %one : i32
  %turns = arith.muli %steps, %parts : i32
  cf.br ^turn(%one : i32)

^turn(%number: i32):
  %part = arith.remui %number, %parts : i32
  %single = arith.cmpi ne, %part, %zero : i32
  %drafting = arith.select %in_rounds, %single, %has_drafts : i1
  %first = arith.select %drafting, %own_ops, %c0 : index
  %end = arith.select %drafting, %all_ops, %own_end : index
  %turn_body = arith.select %single, %c0, %body : index
  %turn_tail = arith.select %single, %c0, %tail : index
  util.call @turn(%first, %end, %closing, %turn_body, %turn_tail, %count, %bound) : (index, index, index, index, index, i32, !util.list<!hal.buffer>) -> ()
  %done = util.call @told(%done_word) : (index) -> i32
  %running = arith.cmpi eq, %done, %zero : i32
  %left = arith.cmpi ult, %number, %turns : i32
  %more = arith.andi %running, %left : i1
  %next = arith.addi %number, %one : i32
  cf.cond_br %more, ^turn(%next : i32), ^end

^end:
  util.call @finish() : () -> ()
  %named = util.call @told(%arithmetic_word) : (index) -> i32
  util.return %named : i32
}

// An argument that is not read is not exported either, as that would copy a constant.
util.func private @dispatch(%rows: tensor<3x?xi32>, %stop: ${stop}, %records: tensor<?x?xi32>, %masks: tensor<?x?xi32>, %state: tensor<?xi8>,
    %out_words: index, %output: i32, %skip: i32, %steps: i32, %ops: i32, %record_words: i32, %mask_words: i32, %words: i32)
    -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %taken_word = arith.constant ${call_taken} : index
  %count = util.call @count_of(%rows) : (tensor<3x?xi32>) -> index
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %rows_buffer = hal.tensor.export %rows : tensor<3x?xi32>{%count} -> !hal.buffer
  %state_buffer = hal.tensor.export %state : tensor<?xi8>{%size} -> !hal.buffer
  %several = arith.cmpi ugt, %steps, %one : i32
  %stop_buffer = scf.if %several -> !hal.buffer {
    %exported = hal.tensor.export %stop : ${stop} -> !hal.buffer
    scf.yield %exported : !hal.buffer
  } else {
    scf.yield %rows_buffer : !hal.buffer
  }
  %records_buffer = util.call @lines_or(%records, %record_words, %rows_buffer) : (tensor<?x?xi32>, i32, !hal.buffer) -> !hal.buffer
  %masks_buffer = util.call @lines_or(%masks, %mask_words, %rows_buffer) : (tensor<?x?xi32>, i32, !hal.buffer) -> !hal.buffer
  %out_bytes = arith.muli %out_words, %c4 : index
  %out_buffer = util.call @for_result(%out_bytes) : (index) -> !hal.buffer
  %taken_buffer = util.call @for_result(%c4) : (index) -> !hal.buffer
  %count_i32 = arith.index_cast %count : index to i32
  %out_words_i32 = arith.index_cast %out_words : index to i32
  %last = scf.while (%assumed = %zero) : (i32) -> i32 {
    %named = util.call @attempt(%rows_buffer, %stop_buffer, %records_buffer, %masks_buffer, %state_buffer, %out_buffer,
        %assumed, %count_i32, %out_words_i32, %output, %skip, %steps, %ops, %record_words, %mask_words, %words)
        : (!hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32) -> i32
    %again = arith.cmpi ne, %named, %assumed : i32
    scf.condition(%again) %named : i32
  } do {
  ^bb0(%named: i32):
    scf.yield %named : i32
  }
  %taken_steps = util.call @told(%taken_word) : (index) -> i32
  hal.buffer.store<%taken_buffer : !hal.buffer>[%c0] value(%taken_steps : i32)
  %done:3 = util.optimization_barrier %out_buffer, %taken_buffer, %state_buffer : !hal.buffer, !hal.buffer, !hal.buffer
  %out = hal.tensor.import %done#0 : !hal.buffer -> tensor<?xi32>{%out_words}
  %taken = hal.tensor.import %done#1 : !hal.buffer -> tensor<1xi32>
  %after = hal.tensor.import %done#2 : !hal.buffer -> tensor<?xi8>{%size}
  util.return %out, %taken, %after : tensor<?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @lines_or(%lines: tensor<?x?xi32>, %words: i32, %other: !hal.buffer) -> !hal.buffer {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %given = arith.cmpi ne, %words, %zero : i32
  %buffer = scf.if %given -> !hal.buffer {
    %count = tensor.dim %lines, %c0 : tensor<?x?xi32>
    %width = tensor.dim %lines, %c1 : tensor<?x?xi32>
    %exported = hal.tensor.export %lines : tensor<?x?xi32>{%count, %width} -> !hal.buffer
    scf.yield %exported : !hal.buffer
  } else {
    scf.yield %other : !hal.buffer
  }
  util.return %buffer : !hal.buffer
}
