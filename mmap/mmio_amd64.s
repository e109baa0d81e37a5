#include "textflag.h"

// func Ring(record *uint32, value uint32, register *uint64, word uint64)
TEXT ·Ring(SB), NOSPLIT, $0-32
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ word+24(FP), DX
	MOVL BX, (AX)
	SFENCE
	MOVQ DX, (DI)
	SFENCE
	RET

#define WORD64(offset) \
	MOVQ offset(SI), AX; \
	MOVQ AX, offset(DI)

// func ringBurst(record *uint32, value uint32, register, head, tail []byte)
//
// String instructions may store in any order, so the copy is spelled out.
TEXT ·ringBurst(SB), NOSPLIT, $0-88
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register_base+16(FP), DI
	MOVQ head_base+40(FP), SI
	MOVQ head_len+48(FP), CX
	MOVQ tail_len+72(FP), DX
	MOVL BX, (AX)
	SFENCE

block:
	TESTQ CX, CX
	JZ    next
	WORD64(0)
	WORD64(8)
	WORD64(16)
	WORD64(24)
	WORD64(32)
	WORD64(40)
	WORD64(48)
	WORD64(56)
	ADDQ  $64, SI
	ADDQ  $64, DI
	SUBQ  $64, CX
	JMP   block

next:
	MOVQ  tail_base+64(FP), SI
	MOVQ  DX, CX
	XORL  DX, DX
	TESTQ CX, CX
	JNZ   block
	SFENCE
	RET
