// Records command buffers from the table of `program.py`, and keeps them.

util.func private @field(%table: !util.buffer, %at: index, %number: index) -> index {
  %c4 = arith.constant 4 : index
  %size = util.buffer.size %table : !util.buffer
  %offset = arith.muli %number, %c4 : index
  %place = arith.addi %at, %offset : index
  %word = util.buffer.load %table[%place for %c4] : !util.buffer{%size} -> i32
  %field = arith.index_cast %word : i32 to index
  util.return %field : index
}

// Two push constants: a number of the entry's, plus the address of a buffer.
util.func private @pushed(%table: !util.buffer, %at: index, %number: index) -> (i32, i32) attributes {inlining_policy = #util.inline.never} {
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %c32 = arith.constant 32 : i64
  %values_at = arith.constant 48 : index
  %bases_at = arith.constant 144 : index
  %bases_bytes = arith.constant ${bases_bytes} : index
  %size = util.buffer.size %table : !util.buffer
  %value_at = affine.apply affine_map<()[a, b, n] -> (a + b + 8 * n)>()[%at, %values_at, %number]
  %base_at = affine.apply affine_map<()[a, b, n] -> (a + b + n)>()[%at, %bases_at, %number]
  %value = util.buffer.load %table[%value_at for %c8] : !util.buffer{%size} -> i64
  %byte = util.buffer.load %table[%base_at for %c1] : !util.buffer{%size} -> i8
  %base = arith.index_castui %byte : i8 to index
  %address_at = arith.muli %base, %c8 : index
  %bases = util.global.load @bases : !util.buffer
  %address = util.buffer.load %bases[%address_at for %c8] : !util.buffer{%bases_bytes} -> i64
  %sum = arith.addi %value, %address : i64
  %upper = arith.shrui %sum, %c32 : i64
  %low = arith.trunci %sum : i64 to i32
  %high = arith.trunci %upper : i64 to i32
  util.return %low, %high : i32, i32
}

util.func private @launch(%commands: !hal.command_buffer, %table: !util.buffer, %at: index, %rows: index) {
  ${pushed}
  %begin = arith.constant ${stage_begin} : index
  %stage = util.call @field(%table, %at, %n0) : (!util.buffer, index, index) -> index
  %waits = util.call @field(%table, %at, %n3) : (!util.buffer, index, index) -> index
  %number = util.call @field(%table, %at, %n4) : (!util.buffer, index, index) -> index
  %first = util.call @field(%table, %at, %n5) : (!util.buffer, index, index) -> index
  %end = util.call @field(%table, %at, %n6) : (!util.buffer, index, index) -> index
  %factor = util.call @field(%table, %at, %n7) : (!util.buffer, index, index) -> index
  %more = util.call @field(%table, %at, %n8) : (!util.buffer, index, index) -> index
  %divisor = util.call @field(%table, %at, %n9) : (!util.buffer, index, index) -> index
  %y = util.call @field(%table, %at, %n10) : (!util.buffer, index, index) -> index
  %z = util.call @field(%table, %at, %n11) : (!util.buffer, index, index) -> index
  %last = arith.minsi %rows, %end : index
  %count = arith.subi %last, %first : index
  %product = arith.muli %count, %factor : index
  %sum = arith.addi %product, %more : index
  %x = arith.divsi %sum, %divisor : index
  %some = arith.cmpi sgt, %count, %n0 : index
  scf.if %some {
    %shader, %main = util.call @shader(%number) : (index) -> (!hal.executable, i64)
    %dependent = arith.cmpi ne, %waits, %n0 : index
    scf.if %dependent {
      hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch") target("Dispatch") flags("None")
    }
    %begins = arith.cmpi eq, %stage, %begin : index
    scf.if %begins {
      hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%shader : !hal.executable)[%main] workgroups([%x, %y, %z])
          constants([${constants}])
          bindings([(%n0 : index)[%n0, %n4], (%n1 : index)[%n0, %n4], (%n2 : index)[%n0, %n4],
                    (%n3 : index)[%n0, %n4], (%n4 : index)[%n0, %n4], (%n5 : index)[%n0, %n4]]) flags("None")
    } else {
      "hal.command_buffer.dispatch"(%commands, %shader, %main, %x, %y, %z, ${constants})
          <{flags = 0 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 24, 0, 0, 0>}>
          : (!hal.command_buffer, !hal.executable, i64, index, index, index,
             i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32) -> ()
    }
  }
  util.return
}

// A shape is a mode (an index into `places.MODES`) plus 16 times the logarithm of a bound on the rows.
// `%tail` is that of the ops which work on the result's rows.
util.func private @record(%opening: index, %first: index, %end: index, %closing: index, %body: index, %tail: index) -> !hal.command_buffer {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c16 = arith.constant 16 : index
  %slots = arith.constant 6 : index
  %any = arith.constant -1 : i64
  %chunk = arith.constant ${chunk} : index
  %entry_bytes = arith.constant ${entry_bytes} : index
  %table = util.buffer.constant : !util.buffer = ${table}
  %size = util.buffer.size %table : !util.buffer
  %device = hal.device.resolve : !hal.device
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("None") categories("Dispatch") affinity(%any) bindings(%slots) : !hal.command_buffer
  scf.for %at = %c0 to %size step %entry_bytes {
    %stage = util.call @field(%table, %at, %c0) : (!util.buffer, index, index) -> index
    %modes = util.call @field(%table, %at, %c1) : (!util.buffer, index, index) -> index
    %flag = util.call @field(%table, %at, %c2) : (!util.buffer, index, index) -> index
    %in_tail = arith.cmpi ne, %flag, %c0 : index
    %shape = arith.select %in_tail, %tail, %body : index
    %mode = arith.remui %shape, %c16 : index
    %shifted = arith.shrui %modes, %mode : index
    %bit = arith.andi %shifted, %c1 : index
    %suits = arith.cmpi ne, %bit, %c0 : index
    %started = arith.cmpi sge, %stage, %first : index
    %unfinished = arith.cmpi slt, %stage, %end : index
    %within = arith.andi %started, %unfinished : i1
    %opens = arith.cmpi eq, %stage, %opening : index
    %closes = arith.cmpi eq, %stage, %closing : index
    %around = arith.ori %opens, %closes : i1
    %asked = arith.ori %within, %around : i1
    %runs = arith.andi %asked, %suits : i1
    scf.if %runs {
      %logarithm = arith.divui %shape, %c16 : index
      %bound = arith.shli %c1, %logarithm : index
      %rows = arith.minui %bound, %chunk : index
      util.call @launch(%commands, %table, %at, %rows) : (!hal.command_buffer, !util.buffer, index, index) -> ()
    }
  }
  hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch") target("Dispatch|Host") flags("None")
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  util.return %commands : !hal.command_buffer
}

// The same, from among the 256 that it keeps.
util.func private @commands(%opening: index, %first: index, %end: index, %closing: index, %body: index, %tail: index) -> !hal.command_buffer
    attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %most = arith.constant 256 : index
  %number = affine.apply affine_map<()[a, b, c, d, e, f] -> (((((b * 65536 + c) * 512 + e) * 512 + f) * 8 - a) * 8 - d)>()
      [%opening, %first, %end, %closing, %body, %tail]
  %key = arith.index_cast %number : index to i64
  %keys = util.global.load @keys : !util.list<i64>
  %recorded = util.global.load @recorded : !util.list<!hal.command_buffer>
  %count = util.list.size %keys : !util.list<i64>
  %found = scf.for %at = %c0 to %count step %c1 iter_args(%so_far = %count) -> index {
    %other = util.list.get %keys[%at] : !util.list<i64>
    %same = arith.cmpi eq, %other, %key : i64
    %either = arith.select %same, %at, %so_far : index
    scf.yield %either : index
  }
  %is_new = arith.cmpi eq, %found, %count : index
  %place = arith.remui %found, %most : index
  scf.if %is_new {
    %new = util.call @record(%opening, %first, %end, %closing, %body, %tail) : (index, index, index, index, index, index) -> !hal.command_buffer
    %length = arith.addi %place, %c1 : index
    util.list.resize %keys, %length : !util.list<i64>
    util.list.resize %recorded, %length : !util.list<!hal.command_buffer>
    util.list.set %keys[%place], %key : !util.list<i64>
    util.list.set %recorded[%place], %new : !util.list<!hal.command_buffer>
  }
  %commands = util.list.get %recorded[%place] : !util.list<!hal.command_buffer>
  util.return %commands : !hal.command_buffer
}
