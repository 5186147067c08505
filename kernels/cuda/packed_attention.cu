// Attention over a packed cache, with its sink and its tail.
#include "attention.cuh"

#define ATTEND(name, CHUNKS, OWN, RESIDENT)                                                      \
    KERNEL(name, (Shape{THREADS, sizeof(Memory<CHUNKS, OWN>), KEYS, 16 * OWN, RESIDENT}),        \
           IN_PLACE Attention attention, IN_PLACE Sequences sequences, IN_PLACE Packed packed) { \
        attend<CHUNKS, OWN, true>(attention, sequences, &packed);                                \
    }

ATTEND(attend_packed_few_128, 2, 1, 2)
ATTEND(attend_packed_many_128, 2, 4, 2)
ATTEND(attend_packed_few_512, 8, 1, 1)
ATTEND(attend_packed_many_512, 8, 2, 1)
