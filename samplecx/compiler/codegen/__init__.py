"""LLVM IR generation: SIMD values, control flow, graph lowering and random numbers."""
