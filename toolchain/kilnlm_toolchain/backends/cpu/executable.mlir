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
