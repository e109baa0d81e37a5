//go:build linux

package device

import (
	"testing"
)

func FuzzParseWQE(f *testing.F) {
	for _, opcode := range []byte{opNop, opWrite, opSendImm, opRead, opCompareSwap} {
		for size := range byte(6) {
			f.Add([]byte{3: opcode, 7: size, 24: 0x80, 32: 0x80, 35: 9, 127: 0}, size)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte, kind uint8) {
		b = append(b, make([]byte, blockSize-len(b)%blockSize)...)
		w, err := parseWQE(b, rc+transport(kind%3))
		size := int(w.blocks) * blockSize
		if size == 0 || size > len(b) {
			t.Fatalf("%d blocks out of %d bytes", w.blocks, len(b))
		}
		if err == nil && segmentSize*(1+len(w.segments))+len(w.inline) > size {
			t.Fatalf("%d segments and %d inline bytes in %d bytes", len(w.segments), len(w.inline), size)
		}
	})
}

func TestRNRDelay(t *testing.T) {
	for code, microseconds := range map[uint8]int64{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 30: 327680, 31: 491520} {
		if got := rnrDelay(code); got.Microseconds() != microseconds {
			t.Errorf("code %d is %v", code, got)
		}
	}
}
