// What every kernel starts from: types, the KERNEL macro and reductions.
//
// The sources include no system header, and compile under NVRTC and, with EMULATED, under a C++ compiler.
// Both builds forbid contraction, so a fused multiply-add is always written out.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// How to launch a kernel. The host reads it from the module, as `<kernel>_shape`.
struct Shape {
    int threads;
    int shared_bytes = 0;
    // What one block covers, where the host has to know.
    int rows = 0;
    int tokens = 0;
    // Blocks that a multiprocessor's registers must hold at once.
    int resident = 1;
};

#ifndef EMULATED
#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
// A parameter that is indexed where it lies, not copied to each thread's stack.
#define IN_PLACE const __grid_constant__
#define KERNEL(name, shape, ...)             \
    extern "C" {                             \
    __device__ Shape name##_shape = (shape); \
    }                                        \
    extern "C" __global__ void __launch_bounds__((shape).threads, (shape).resident) name(__VA_ARGS__)

extern __shared__ __align__(1024) u8 shared_bytes[];
#endif

#include "instructions.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
constexpr Shape PLAIN = {THREADS};
// For kernels that call `block_reduce`.
constexpr Shape REDUCING = {THREADS, WARPS * sizeof(u64)};

template <class T> DEVICE T& shared() { return *reinterpret_cast<T*>(shared_bytes); }
template <class T> DEVICE T read(const void* address) { return *static_cast<const T*>(address); }
template <class T> DEVICE void write(void* address, T value) { *static_cast<T*>(address) = value; }

// The first statement of most kernels.
DEVICE void wait_for_inputs() {
    wait_for_last_kernel();
    let_next_kernel_start();
}

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE float infinity() { return __uint_as_float(0x7F800000); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float silu(float x) { return x / (1.0f + expf(-x)); }
DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// As integers, magnitudes keep their order and NaN comes out on top.
DEVICE u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

// An integer that sorts as `x` does, with both zeros equal.
DEVICE u32 sortable(float x) {
    u32 bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

// The largest of these belongs to the highest score, and on a tie to the lowest index.
DEVICE u64 ranking(float score, int index) { return u64(sortable(score)) << 32 | ~u32(index); }
DEVICE int ranked_index(u64 rank) { return ~u32(rank); }

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
    template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Every run of LANES lanes gets its own result.
template <int LANES = 32, class T, class Join> DEVICE T warp_reduce(T value, Join join) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

// Uses the start of shared memory.
template <class T, class Join> DEVICE T block_reduce(T value, Join join) {
    T(&partial)[WARPS] = shared<T[WARPS]>();
    value = warp_reduce(value, join);
    if (lane_index() == 0) partial[warp_index()] = value;
    __syncthreads();  // Every warp has written its part.
    value = partial[0];
    for (int warp = 1; warp < WARPS; warp++) value = join(value, partial[warp]);
    __syncthreads();
    return value;
}

// For kernels with a block for each row and each COLUMN_SPAN of its columns.
constexpr int COLUMN_SPAN = 4 * THREADS;
constexpr Shape ELEMENTWISE = {THREADS, 0, COLUMN_SPAN};

template <class Visit> DEVICE void for_own_columns(int columns, Visit visit) {
#pragma unroll
    for (int part = 0; part < COLUMN_SPAN / THREADS; part++) {
        int column = blockIdx.y * COLUMN_SPAN + part * THREADS + threadIdx.x;
        if (column < columns) visit(column);
    }
}
