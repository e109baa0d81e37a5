#include "textflag.h"

// PREFETCHW (AX), which the assembler does not know.
#define PREFETCHW_AX BYTE $0x0f; BYTE $0x0d; BYTE $0x08

TEXT ·Relax(SB), NOSPLIT, $0-0
	PAUSE
	RET

TEXT ·Prefetch(SB), NOSPLIT, $0-8
	MOVQ p+0(FP), AX
	PREFETCHT0 (AX)
	RET

TEXT ·PrefetchWrite(SB), NOSPLIT, $0-8
	MOVQ p+0(FP), AX
	PREFETCHW_AX
	RET

TEXT ·Claim(SB), NOSPLIT, $0-24
	MOVQ data+0(FP), AX
	PREFETCHW_AX
	MOVQ cursor+8(FP), AX
	PREFETCHW_AX
	MOVQ later+16(FP), AX
	PREFETCHW_AX
	RET
