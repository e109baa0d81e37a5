#include "textflag.h"

// YIELD takes no time on most cores; ISB gives a short, real pause.
TEXT ·Relax(SB), NOSPLIT, $0-0
	ISB $15
	RET

TEXT ·Prefetch(SB), NOSPLIT, $0-8
	MOVD p+0(FP), R0
	PRFM (R0), PLDL1KEEP
	RET

TEXT ·PrefetchWrite(SB), NOSPLIT, $0-8
	MOVD p+0(FP), R0
	PRFM (R0), PSTL1KEEP
	RET

TEXT ·Claim(SB), NOSPLIT, $0-24
	MOVD data+0(FP), R0
	PRFM (R0), PSTL1KEEP
	MOVD cursor+8(FP), R0
	PRFM (R0), PSTL1KEEP
	MOVD later+16(FP), R0
	PRFM (R0), PSTL1KEEP
	RET
