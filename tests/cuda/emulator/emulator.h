// What the emulator's parts share.
#pragma once
#include <cstddef>
#include <cstring>
#include <tuple>
#include <vector>

struct Dim3 {
    unsigned x, y, z;
};

struct Function {
    // Unpacks the arguments and runs one thread.
    void (*run)(const unsigned char* arguments);
    size_t argument_bytes;
    const char* name;
    // Starts with the kernel's `Shape`, whose first field is the most threads that a block may have.
    const int* shape;
    unsigned shared_limit = 48 << 10;
};

struct Launch {
    const Function* function;
    Dim3 grid;
    unsigned threads, shared_bytes;
    std::vector<unsigned char> arguments;
};

// The driver's error codes.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
};

std::vector<Function*>& functions();
// An environment variable's value as a number.
long setting(const char* name, long fallback);
// Runs every block. Says on stderr what went wrong, if anything did.
Status execute(const Launch& launch);

// Memory that is filled with NaN and ends where an inaccessible page begins.
struct Guarded {
    unsigned char *mapping, *start;
    size_t mapped, bytes;

    explicit Guarded(size_t bytes);
    Guarded(const Guarded&) = delete;
    ~Guarded();
};
