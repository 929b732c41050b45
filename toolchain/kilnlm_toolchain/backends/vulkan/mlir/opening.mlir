// What the module keeps. It drives IREE's HAL itself: a step of tensor ops would make several fences and allocations,
// and each costs as much as a small model's layers.
//
// IREE takes loads from a HAL buffer, and making an executable, for pure. Barriers keep them where they stand.

util.global private @buffers : !util.list<!hal.buffer>  // the room for results, and then by `launch.Base`
util.global private @bases : !util.buffer               // their addresses, as i64
util.global private @fences : !util.list<!hal.fence>    // the last submission's, and one for the next
util.global private @shaders : !util.list<!hal.executable>
util.global private @keys : !util.list<i64>
util.global private @recorded : !util.list<!hal.command_buffer>
util.global private @matrices : i32  // 1 + an index into `contract.MATRICES`, or 0

util.initializer {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %shader_count = arith.constant ${shaders} : index
  %bases_bytes = arith.constant ${bases_bytes} : index
  %zero = arith.constant 0 : i64
  %device = hal.device.resolve : !hal.device
  %known, %wide = hal.device.query<%device : !hal.device> key("vulkan.feature" :: "shader_int64") : i1, i1 = false
  cf.assert %wide, "the shaders need a Vulkan device with shaderInt64"
  %buffers = util.list.create %c1 : !util.list<!hal.buffer>
  %bases = util.buffer.alloc uninitialized : !util.buffer{%bases_bytes}
  %fences = util.list.create %c2 : !util.list<!hal.fence>
  %shaders = util.list.create %shader_count : !util.list<!hal.executable>
  %keys = util.list.create %c1 : !util.list<i64>
  %recorded = util.list.create %c1 : !util.list<!hal.command_buffer>
  %c8 = arith.constant 8 : index
  util.buffer.store %zero, %bases[%c0 for %c8] : i64 -> !util.buffer{%bases_bytes}
  util.list.resize %buffers, %c1 : !util.list<!hal.buffer>
  util.list.resize %fences, %c2 : !util.list<!hal.fence>
  util.list.resize %shaders, %shader_count : !util.list<!hal.executable>
  %spare = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  util.list.set %fences[%c1], %spare : !util.list<!hal.fence>
  util.global.store %buffers, @buffers : !util.list<!hal.buffer>
  util.global.store %bases, @bases : !util.buffer
  util.global.store %fences, @fences : !util.list<!hal.fence>
  util.global.store %shaders, @shaders : !util.list<!hal.executable>
  util.global.store %keys, @keys : !util.list<i64>
  util.global.store %recorded, @recorded : !util.list<!hal.command_buffer>
  util.return
}

util.initializer {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i32
  %any = arith.constant -1 : i64
  %control_bytes = arith.constant ${control_bytes} : index
  %call_bytes = arith.constant 256 : index
  %mailbox_bytes = arith.constant ${mailbox_bytes} : index
  %device = hal.device.resolve : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %type = hal.memory_type<"DeviceLocal"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
  %control = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%type) usage(%usage) : !hal.buffer{%control_bytes}
  %call = util.call @on_host(%call_bytes) : (index) -> !hal.buffer
  %mailbox = util.call @on_host(%mailbox_bytes) : (index) -> !hal.buffer
  %last, %next = util.call @next_fences() : () -> (!hal.fence, !hal.fence)
  hal.device.queue.fill<%device : !hal.device> affinity(%any) wait(%last) signal(%next)
      target(%control : !hal.buffer)[%c0] length(%control_bytes) pattern(%zero : i32) flags("None")
  util.call @keep(%control) : (!hal.buffer) -> ()
  util.call @keep(%call) : (!hal.buffer) -> ()
  util.call @keep(%mailbox) : (!hal.buffer) -> ()
${parameters}
  %buffers = util.global.load @buffers : !util.list<!hal.buffer>
  %no_room = util.call @on_host(%c1) : (index) -> !hal.buffer
  util.list.set %buffers[%c0], %no_room : !util.list<!hal.buffer>
  %count = util.list.size %buffers : !util.list<!hal.buffer>
  scf.for %base = %c1 to %count step %c1 {
    util.call @locate(%base) : (index) -> ()
  }
  %matrices = util.call @told(%c2) : (index) -> i32
  util.global.store %matrices, @matrices : i32
  util.call @tell(%c0, %zero) : (index, i32) -> ()
  util.return
}

util.func private @on_host(%size: index) -> !hal.buffer {
  %any = arith.constant -1 : i64
  %device = hal.device.resolve : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %type = hal.memory_type<"HostVisible|HostCoherent|DeviceVisible"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage|Mapping"> : i32
  %buffer = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%type) usage(%usage) : !hal.buffer{%size}
  util.return %buffer : !hal.buffer
}

// A driver is slow to allocate, so small results are cut from one buffer until it is used up. It lasts as long as they do.
util.func private @for_result(%size: index) -> !hal.buffer attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %least = arith.constant 2097152 : index
  %buffers = util.global.load @buffers : !util.list<!hal.buffer>
  %kept = util.list.get %buffers[%c0] : !util.list<!hal.buffer>
  %room = hal.buffer.length<%kept : !hal.buffer> : index
  %taken = affine.apply affine_map<()[n] -> ((n ceildiv 256) * 256)>()[%size]
  %small = arith.cmpi ult, %taken, %least : index
  %result = scf.if %small -> !hal.buffer {
    %fits = arith.cmpi ult, %taken, %room : index
    %source, %length = scf.if %fits -> (!hal.buffer, index) {
      scf.yield %kept, %room : !hal.buffer, index
    } else {
      %new = util.call @on_host(%least) : (index) -> !hal.buffer
      scf.yield %new, %least : !hal.buffer, index
    }
    %left = arith.subi %length, %taken : index
    %rest = hal.buffer.subspan<%source : !hal.buffer>[%taken, %left] : !hal.buffer
    util.list.set %buffers[%c0], %rest : !util.list<!hal.buffer>
    %piece = hal.buffer.subspan<%source : !hal.buffer>[%c0, %size] : !hal.buffer
    scf.yield %piece : !hal.buffer
  } else {
    %whole = util.call @on_host(%size) : (index) -> !hal.buffer
    scf.yield %whole : !hal.buffer
  }
  util.return %result : !hal.buffer
}

util.func private @keep(%buffer: !hal.buffer) {
  %c1 = arith.constant 1 : index
  %buffers = util.global.load @buffers : !util.list<!hal.buffer>
  %count = util.list.size %buffers : !util.list<!hal.buffer>
  %more = arith.addi %count, %c1 : index
  util.list.resize %buffers, %more : !util.list<!hal.buffer>
  util.list.set %buffers[%count], %buffer : !util.list<!hal.buffer>
  util.return
}

util.func private @load(%scope: !util.buffer, %key: !util.buffer, %size: index) {
  %any = arith.constant -1 : i64
  %start = arith.constant 0 : i64
  %device = hal.device.resolve : !hal.device
  %type = hal.memory_type<"DeviceLocal"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage|SharingImmutable"> : i32
  util.call @finish() : () -> ()
  %last, %next = util.call @next_fences() : () -> (!hal.fence, !hal.fence)
  %buffer = io_parameters.load<%device : !hal.device> affinity(%any) wait(%last) signal(%next) type(%type) usage(%usage) {
    %scope::%key[%start] : !hal.buffer{%size}
  }
  util.call @keep(%buffer) : (!hal.buffer) -> ()
  util.call @finish() : () -> ()
  util.return
}

// The fences that a submission waits for and signals. It is for `@finish` or `@await` to make the next.
util.func private @next_fences() -> (!hal.fence, !hal.fence) attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %fences = util.global.load @fences : !util.list<!hal.fence>
  %last = util.list.get %fences[%c0] : !util.list<!hal.fence>
  %next = util.list.get %fences[%c1] : !util.list<!hal.fence>
  util.list.set %fences[%c0], %next : !util.list<!hal.fence>
  util.return %last, %next : !hal.fence, !hal.fence
}

// Making a fence is slow, so that is done here, while the GPU works.
util.func private @await(%fence: !hal.fence) attributes {inlining_policy = #util.inline.never} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %forever = arith.constant -1 : i32
  %device = hal.device.resolve : !hal.device
  %fences = util.global.load @fences : !util.list<!hal.fence>
  %last = util.list.get %fences[%c0] : !util.list<!hal.fence>
  %next = util.list.get %fences[%c1] : !util.list<!hal.fence>
  %taken = util.cmp.eq %last, %next : !hal.fence
  scf.if %taken {
    %spare = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
    util.list.set %fences[%c1], %spare : !util.list<!hal.fence>
  }
  %status = hal.fence.await until([%fence]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "the GPU did not finish its work"
  util.return
}

util.func private @finish() {
  %c0 = arith.constant 0 : index
  %fences = util.global.load @fences : !util.list<!hal.fence>
  %last = util.list.get %fences[%c0] : !util.list<!hal.fence>
  util.call @await(%last) : (!hal.fence) -> ()
  util.return
}

util.func private @buffer(%base: index) -> !hal.buffer {
  %buffers = util.global.load @buffers : !util.list<!hal.buffer>
  %buffer = util.list.get %buffers[%base] : !util.list<!hal.buffer>
  %opaque = util.optimization_barrier %buffer : !hal.buffer
  util.return %opaque : !hal.buffer
}

// A word of `program.Call`.
util.func private @tell(%word: index, %value: i32) {
  %c2 = arith.constant 2 : index
  %call = util.call @buffer(%c2) : (index) -> !hal.buffer
  %at = arith.shli %word, %c2 : index
  hal.buffer.store<%call : !hal.buffer>[%at] value(%value : i32)
  util.return
}

util.func private @told(%word: index) -> i32 attributes {inlining_policy = #util.inline.never} {
  %c2 = arith.constant 2 : index
  %call = util.call @buffer(%c2) : (index) -> !hal.buffer
  %at = arith.shli %word, %c2 : index
  %value = hal.buffer.load<%call : !hal.buffer>[%at] : i32
  util.return %value : i32
}

// Only a shader can learn a buffer's address.
util.func private @locate(%base: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %c8 = arith.constant 8 : index
  %c16 = arith.constant 16 : index
  %any = arith.constant -1 : i64
  %z = arith.constant 0 : i32
  %bases_bytes = arith.constant ${bases_bytes} : index
  %device = hal.device.resolve : !hal.device
  %buffer = util.call @buffer(%base) : (index) -> !hal.buffer
  %call = util.call @buffer(%c2) : (index) -> !hal.buffer
  %shader, %main = util.call @shader(%c0) : (index) -> (!hal.executable, i64)
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("OneShot") categories("Dispatch") affinity(%any) : !hal.command_buffer
  hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%shader : !hal.executable)[%main] workgroups([%c1, %c1, %c1])
      constants([%z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z, %z])
      bindings([(%buffer : !hal.buffer)[%c0, %c4], (%call : !hal.buffer)[%c0, %c16]]) flags("None")
  hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch") target("Dispatch|Host") flags("None")
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %last, %next = util.call @next_fences() : () -> (!hal.fence, !hal.fence)
  hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%last) signal(%next) commands(%commands) flags("None")
  util.call @finish() : () -> ()
  %low = util.call @told(%c0) : (index) -> i32
  %high = util.call @told(%c1) : (index) -> i32
  %bases = util.global.load @bases : !util.buffer
  %at = arith.muli %base, %c8 : index
  %after = arith.addi %at, %c4 : index
  util.buffer.store %low, %bases[%at for %c4] : i32 -> !util.buffer{%bases_bytes}
  util.buffer.store %high, %bases[%after for %c4] : i32 -> !util.buffer{%bases_bytes}
  util.return
}

// The driver compiles a shader on its first use. It may not be able to compile those for another device.
util.func private @shader(%number: index) -> (!hal.executable, i64) attributes {inlining_policy = #util.inline.never} {
  %any = arith.constant -1 : i64
  %none = util.null : !hal.executable
  %kept_device = hal.device.resolve : !hal.device
  %device = util.optimization_barrier %kept_device : !hal.device
  %shaders = util.global.load @shaders : !util.list<!hal.executable>
  %kept = util.list.get %shaders[%number] : !util.list<!hal.executable>
  %missing = util.cmp.eq %kept, %none : !hal.executable
  %nothing = arith.constant -1 : index
  %wanted = arith.select %missing, %number, %nothing : index
  %shader, %main = scf.index_switch %wanted -> !hal.executable, i64
${shader_cases}
  default {
    %same = hal.executable.lookup.function target(%kept : !hal.executable) function(@shader0::@spirv::@main) : i64
    scf.yield %kept, %same : !hal.executable, i64
  }
  util.list.set %shaders[%number], %shader : !util.list<!hal.executable>
  util.return %shader, %main : !hal.executable, i64
}
