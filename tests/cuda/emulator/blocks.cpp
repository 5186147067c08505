// Runs a kernel's blocks one after another, with a fiber for each thread.
//
// A warp runs until it reaches a barrier, and only then does the next one start. With EMULATOR_REVERSED=1,
// blocks, warps and lanes go last to first. A missing barrier shows in at least one of the two orders.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_builtins.h"
#include "fiber.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char* shared_bytes;

Guarded::Guarded(size_t bytes) : bytes(bytes) {
    size_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
    mapped = usable + 2 * page;
    mapping =
        static_cast<unsigned char*>(mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE))
        perror("emulator"), abort();
    memset(mapping + page, 0xFF, usable);
    start = mapping + page + usable - (bytes + 15) / 16 * 16;
}

Guarded::~Guarded() { munmap(mapping, mapped); }

namespace {

constexpr int MAX_THREADS = 1024;
constexpr size_t MAX_SHARED_BYTES = 256 << 10;

enum State { RUNNABLE, EXCHANGING, AT_BARRIER, FINISHED };

struct Copy {
    void* to;
    const void* from;
    int group;
};

struct Thread {
    Fiber fiber;
    State state;
    // Copies land only when they are waited for.
    std::vector<Copy> copies;
    int groups;
};

Thread threads[MAX_THREADS];
Fiber scheduler;
const Launch* current;
// Lanes write one row while slower ones still read the other.
unsigned long long exchanged[2][32];
int turn;

thread_local bool executing;
sigjmp_buf escape;
struct sigaction previous[NSIG];

void pause(State state) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    thread.fiber.switch_to(scheduler);
}

void run_thread() {
    for (;;) {
        current->function->run(current->arguments.data());
        pause(FINISHED);
    }
}

int in_order(int index, int count) {
    static const bool reversed = setting("EMULATOR_REVERSED", 0);
    return reversed ? count - 1 - index : index;
}

// Returns the state in which the warp stops. EXCHANGING means that its lanes have gone different ways.
State run_warp(int warp) {
    for (;; turn ^= 1) {
        int counts[4] = {};
        for (int index = 0; index < 32; index++) {
            Thread& thread = threads[threadIdx.x = 32 * warp + in_order(index, 32)];
            if (thread.state != FINISHED) scheduler.switch_to(thread.fiber);
            counts[thread.state]++;
        }
        if (counts[EXCHANGING] == 32) continue;
        return counts[FINISHED] == 32 ? FINISHED : counts[AT_BARRIER] == 32 ? AT_BARRIER : EXCHANGING;
    }
}

// Returns whether its threads kept together.
bool run_block() {
    memset(shared_bytes, 0xFF, current->shared_bytes);
    for (unsigned index = 0; index < blockDim.x; index++)
        threads[index].state = RUNNABLE, threads[index].copies.clear(), threads[index].groups = 0;
    for (int warps = blockDim.x / 32;;) {
        int counts[4] = {};
        for (int index = 0; index < warps; index++) counts[run_warp(in_order(index, warps))]++;
        if (counts[AT_BARRIER] != warps) return counts[FINISHED] == warps;
    }
}

void on_signal(int signal, siginfo_t*, void*) {
    if (executing) siglongjmp(escape, signal);
    // Not a kernel's doing: the instruction runs again, under the program's own handler.
    sigaction(signal, &previous[signal], nullptr);
}

bool start() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGTRAP}) sigaction(signal, &action, &previous[signal]);
    for (Thread& thread : threads) thread.fiber.prepare(run_thread);
    return true;
}

Status fail(Status status, const char* what) {
    executing = false;
    fprintf(stderr, "emulator: %s in %s, block (%u, %u, %u), thread %u\n", what, current->function->name,
            blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x);
    return status;
}

}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

unsigned long long exchange(unsigned long long value, int lane) {
    unsigned long long* row = exchanged[turn];
    row[threadIdx.x % 32] = value;
    pause(EXCHANGING);
    return row[lane % 32];
}

// The destination turns to NaN at once, which shows a reader that has not finished with it.
void copy_async(void* to, const void* from, bool valid) {
    Thread& thread = threads[threadIdx.x];
    *static_cast<uint4*>(to) = {~0u, ~0u, ~0u, ~0u};
    thread.copies.push_back({to, valid ? from : nullptr, thread.groups});
}

void commit_copies() { threads[threadIdx.x].groups++; }

void finish_copies(int pending) {
    Thread& thread = threads[threadIdx.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group < thread.groups - pending; copy++)
        *static_cast<uint4*>(copy->to) = copy->from ? *static_cast<const uint4*>(copy->from) : uint4{};
    thread.copies.erase(thread.copies.begin(), copy);
}

Status execute(const Launch& launch) {
    [[maybe_unused]] static const bool started = start();
    static const Guarded shared(MAX_SHARED_BYTES);
    shared_bytes = shared.start + MAX_SHARED_BYTES - (launch.shared_bytes + 15) / 16 * 16;
    current = &launch, gridDim = launch.grid, blockDim = {launch.threads, 1, 1};
    // The build turns a misaligned access into a trap.
    if (int signal = sigsetjmp(escape, 0))
        return signal == SIGSEGV || signal == SIGBUS ? fail(ILLEGAL_ADDRESS, "out-of-bounds access")
                                                     : fail(MISALIGNED_ADDRESS, "misaligned access");
    executing = true;
    for (unsigned count = gridDim.x * gridDim.y * gridDim.z, index = 0; index < count; index++) {
        unsigned block = in_order(index, count);
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        if (!run_block())
            return fail(LAUNCH_FAILED, "threads missed a barrier or a shuffle that others reached");
    }
    executing = false;
    return SUCCESS;
}
