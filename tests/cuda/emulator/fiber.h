// A stack that the scheduler can switch to and from.
#pragma once
#include <cstdlib>

// The odd size keeps the stacks' tops out of each other's cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 320;

#ifdef __x86_64__
// `swapcontext` makes a system call each time, and one matrix instruction takes a thousand switches.
struct Fiber {
    void *stack, *frame, *resume;

    void prepare(void (*entry)()) {
        // As after a call, the stack is eight bytes short of alignment.
        stack = static_cast<char*>(aligned_alloc(64, STACK_BYTES)) + STACK_BYTES - 8;
        resume = reinterpret_cast<void*>(entry);
    }
    __attribute__((always_inline)) void switch_to(Fiber& other) {
        Fiber *from = this, *to = &other;
        asm volatile("lea 1f(%%rip), %%rax\n mov %%rsp, (%0)\n mov %%rbp, 8(%0)\n mov %%rax, 16(%0)\n"
                     "mov (%1), %%rsp\n mov 8(%1), %%rbp\n jmp *16(%1)\n1:"
                     : "+D"(from), "+S"(to)
                     :
                     : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                       "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                       "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
    }
};
#else
#include <ucontext.h>

struct Fiber {
    ucontext_t context;

    void prepare(void (*entry)()) {
        getcontext(&context);
        context.uc_stack.ss_sp = malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, entry, 0);
    }
    void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};
#endif
