// The part of CUDA C++ that the kernels use, for an ordinary compiler. It is included before each source.
#pragma once
#include <math.h>

#include "emulator.h"

#define EMULATED
#define DEVICE inline
#define OUT_OF_LINE inline
#define IN_PLACE const
#define KERNEL(name, shape, ...)                                                      \
    static void name(__VA_ARGS__);                                                    \
    static const Shape name##_shape = (shape);                                        \
    static const bool name##_known = enrol<name>(#name, &name##_shape.threads, name); \
    static void name(__VA_ARGS__)

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* shared_bytes;

void __syncthreads();
// Waits for the whole warp, and returns the value that `lane` gave.
unsigned long long exchange(unsigned long long value, int lane);
void copy_async(void* to, const void* from, bool valid);
void commit_copies();
void finish_copies(int pending);
template <int PENDING> void wait_for_copies() { finish_copies(PENDING); }

template <class To, class From> To same_bits(From from) {
    To to = {};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

inline void __syncwarp() { exchange(0, 0); }
template <class T> T __shfl_sync(unsigned, T value, int lane) {
    return same_bits<T>(exchange(same_bits<unsigned long long>(value), lane));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline int __float2int_rn(float value) { return value == value ? lrintf(value) : 0; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
// One thread runs at a time.
template <class T> T atomicAdd(T* sum, T value) { return (*sum += value) - value; }

// Reads parameters one after another, each at its own alignment.
struct Unpacker {
    const unsigned char* arguments;
    size_t end = 0;

    template <class T> size_t skip() {
        return (end = (end + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T)) - sizeof(T);
    }
    template <class T> const T& next() { return *reinterpret_cast<const T*>(arguments + skip<T>()); }
};

template <auto ENTRY, class... Parameters>
bool enrol(const char* name, const int* shape, void (*)(Parameters...)) {
    auto run = [](const unsigned char* arguments) {
        Unpacker unpacker{arguments};
        std::apply(ENTRY, std::tuple<const Parameters&...>{unpacker.next<Parameters>()...});
    };
    Unpacker sizes{nullptr};
    (sizes.skip<Parameters>(), ...);
    functions().push_back(new Function{run, sizes.end, name, shape});
    return true;
}
