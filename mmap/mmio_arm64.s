#include "textflag.h"

// Barrier options, from the CRm field of DMB and DSB.
#define OSHLD $1
#define OSHST $2
#define OSH $3
#define ST $14

// func Ring(record *uint32, value uint32, register *uint64, word uint64)
TEXT ·Ring(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  word+24(FP), R3
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST
	MOVD  R3, (R2)
	DSB   ST
	RET

// func ringBurst(record *uint32, value uint32, register, head, tail []byte)
//
// One instruction stores each block, which gives write combining its best chance.
TEXT ·ringBurst(SB), NOSPLIT, $0-88
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register_base+16(FP), R2
	MOVD  head_base+40(FP), R3
	MOVD  head_len+48(FP), R4
	MOVD  tail_len+72(FP), R5
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST

block:
	CBZ    R4, next
	VLD4.P 64(R3), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4.P [V0.D2, V1.D2, V2.D2, V3.D2], 64(R2)
	SUB    $64, R4
	B      block

next:
	MOVD tail_base+64(FP), R3
	MOVD R5, R4
	MOVD ZR, R5
	CBNZ R4, block
	DSB  ST
	RET

// func publish(record *uint32, value uint32)
TEXT ·publish(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	DMB   OSH
	MOVW  R1, (R0)
	RET

// func acquire()
TEXT ·acquire(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
