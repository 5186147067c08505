# What code for Microsoft's C runtime expects, and MinGW's lacks.
        .text
        .globl __chkstk
__chkstk:
        jmp ___chkstk_ms

        .data
# Marks the use of floating point. Nothing reads it.
        .globl _fltused
_fltused:
        .long 0
# A panic is thrown as a C++ exception, whose type must point to something.
        .globl "??_7type_info@@6B@"
"??_7type_info@@6B@":
        .quad 0
