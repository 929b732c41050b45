// Runs one turn of a call; see shaders/call.glsl.

// See `@record`.
util.func private @shape(%rows: i32, %prompt: i1) -> index attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c2 = arith.constant 2 : i32
  %c3 = arith.constant 3 : i32
  %c4 = arith.constant 4 : i32
  %c32 = arith.constant 32 : i32
  %c64 = arith.constant 64 : i32
  %last = arith.subi %rows, %c1 : i32
  %zeros = math.ctlz %last : i32
  %logarithm = arith.subi %c32, %zeros : i32
  %rounded = arith.addi %logarithm, %c1 : i32
  %halved = arith.divui %rounded, %c2 : i32
  %answering = arith.minui %halved, %c2 : i32
  %matrices = util.global.load @matrices : i32
  %portable = arith.cmpi eq, %matrices, %c0 : i32
  %many = arith.cmpi ugt, %rows, %c64 : i32
  %tile = arith.select %many, %c3, %c2 : i32
  %pairs = arith.muli %matrices, %c2 : i32
  %on_matrices = arith.addi %pairs, %tile : i32
  %prompting = arith.select %portable, %c3, %on_matrices : i32
  %mode = arith.select %prompt, %prompting, %answering : i32
  %high = arith.shli %logarithm, %c4 : i32
  %word = arith.addi %high, %mode : i32
  %shape = arith.index_cast %word : i32 to index
  util.return %shape : index
}

// Returns the fence of the submission before. `%bound` has the buffers that begin.comp reads.
util.func private @submit(%commands: !hal.command_buffer, %bound: !util.list<!hal.buffer>) -> !hal.fence
    attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %c4 = arith.constant 4 : index
  %c5 = arith.constant 5 : index
  %any = arith.constant -1 : i64
  %device = hal.device.resolve : !hal.device
  %rows = util.list.get %bound[%c0] : !util.list<!hal.buffer>
  %stop = util.list.get %bound[%c1] : !util.list<!hal.buffer>
  %records = util.list.get %bound[%c2] : !util.list<!hal.buffer>
  %masks = util.list.get %bound[%c3] : !util.list<!hal.buffer>
  %state = util.list.get %bound[%c4] : !util.list<!hal.buffer>
  %out = util.list.get %bound[%c5] : !util.list<!hal.buffer>
  %last, %next = util.call @next_fences() : () -> (!hal.fence, !hal.fence)
  // The host signals IREE's fences, so waiting for the last would leave the GPU idle for most of a millisecond.
  // Submissions go to one queue in order, and each ends in a barrier, which holds back the later ones too.
  %nothing = util.null : !hal.fence
  hal.device.queue.execute.indirect<%device : !hal.device> affinity(%any) wait(%nothing) signal(%next) commands(%commands) bindings([
    (%rows : !hal.buffer)[%c0, %c4], (%stop : !hal.buffer)[%c0, %c4], (%records : !hal.buffer)[%c0, %c4],
    (%masks : !hal.buffer)[%c0, %c4], (%state : !hal.buffer)[%c0, %c4], (%out : !hal.buffer)[%c0, %c4]
  ]) flags("None")
  util.return %last : !hal.fence
}

// Submits the ops from `%first_op` to `%end_op`, and waits for the submission before. If they ask for n-grams, it answers.
util.func private @turn(%first_op: index, %end_op: index, %closing: index, %body: index, %tail: index, %count: i32, %bound: !util.list<!hal.buffer>) {
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %none = arith.constant ${stage_none} : index
  %begin = arith.constant ${stage_begin} : index
  %asking = arith.constant ${asking} : index
  %first = arith.addi %first_op, %first_op : index
  %end = arith.addi %end_op, %end_op : index
  %reached = arith.cmpi sle, %first, %asking : index
  %included = arith.cmpi slt, %asking, %end : index
  %asks = arith.andi %reached, %included : i1
  %opening, %rest = scf.if %asks -> (index, index) {
    %answered = arith.addi %asking, %c1 : index
    %question = util.call @commands(%begin, %first, %answered, %none, %body, %tail) : (index, index, index, index, index, index) -> !hal.command_buffer
    %earlier = util.call @submit(%question, %bound) : (!hal.command_buffer, !util.list<!hal.buffer>) -> !hal.fence
    util.call @finish() : () -> ()
    %mailbox = util.call @buffer(%c3) : (index) -> !hal.buffer
    ${look_up}
    scf.yield %none, %answered : index, index
  } else {
    scf.yield %begin, %first : index, index
  }
  // A driver resets the GPU if one submission takes seconds, so many rows take several.
  %c16 = arith.constant 16 : index
  %of_one_row = arith.constant ${submitted_stages} : index
  %logarithm = arith.divui %body, %c16 : index
  %share = arith.shrui %of_one_row, %logarithm : index
  %stages = arith.maxui %share, %c1 : index
  cf.br ^part(%opening, %rest : index, index)

^part(%own_opening: index, %from: index):
  %reach = arith.addi %from, %stages : index
  %more = arith.cmpi slt, %reach, %end : index
  %to = arith.select %more, %reach, %end : index
  %own_closing = arith.select %more, %none, %closing : index
  %commands = util.call @commands(%own_opening, %from, %to, %own_closing, %body, %tail) : (index, index, index, index, index, index) -> !hal.command_buffer
  %before = util.call @submit(%commands, %bound) : (!hal.command_buffer, !util.list<!hal.buffer>) -> !hal.fence
  util.call @await(%before) : (!hal.fence) -> ()
  cf.cond_br %more, ^part(%none, %to : index, index), ^done

^done:
  util.return
}

// Writes the words of `program.Call`, from its second on, and returns the buffers for begin.comp.
util.func private @announce(%words: !util.list<i32>, %rows: !hal.buffer, %stop: !hal.buffer, %records: !hal.buffer, %masks: !hal.buffer,
    %state: !hal.buffer, %out: !hal.buffer) -> !util.list<!hal.buffer> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %unit = arith.constant ${unit} : index
  %units_word = arith.constant ${call_state_units} : index
  util.call @finish() : () -> ()
  %count = util.list.size %words : !util.list<i32>
  scf.for %at = %c0 to %count step %c1 {
    %value = util.list.get %words[%at] : !util.list<i32>
    %word = arith.addi %at, %c1 : index
    util.call @tell(%word, %value) : (index, i32) -> ()
  }
  %serial = util.call @told(%c0) : (index) -> i32
  %next = arith.addi %serial, %one : i32
  util.call @tell(%c0, %next) : (index, i32) -> ()
  %size = hal.buffer.length<%state : !hal.buffer> : index
  %units = arith.divui %size, %unit : index
  %units_i32 = arith.index_cast %units : index to i32
  util.call @tell(%units_word, %units_i32) : (index, i32) -> ()
  %bound = util.list.construct [%rows : !hal.buffer, %stop : !hal.buffer, %records : !hal.buffer, %masks : !hal.buffer, %state : !hal.buffer, %out : !hal.buffer]
      : !util.list<!hal.buffer>
  util.return %bound : !util.list<!hal.buffer>
}
