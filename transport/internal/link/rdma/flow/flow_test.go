package flow

import (
	"encoding/binary"
	"errors"
	"testing"
)

var small = Config{Window: 64, Receives: 4, PeerReceives: 4, Slots: 4}

func TestViolations(t *testing.T) {
	const finished = kindEnd<<kindShift | uint32(Finished)<<endShift
	type arrival struct {
		imm    uint32
		length int
	}
	for name, arrivals := range map[string][]arrival{
		"overrun":               {{0, 60}, {0, 5}},
		"negative length":       {{0, -1}},
		"bytes never sent":      {{1, 0}},
		"receives never used":   {{1 << receivesShift, 0}},
		"no credit":             {{}, {}, {}, {}, {}},
		"unknown kind":          {{3 << kindShift, 0}},
		"leaving, in version 1": {{kindLeave<<kindShift | uint32(Finished)<<endShift, 0}},
		"empty end":             {{kindEnd << kindShift, 0}},
		"end before the data":   {{0, 10}, {finished | 9, 0}},
		"end past the ring":     {{finished | 65, 0}},
		"repeated end":          {{finished, 0}, {finished, 0}},
		"data after the end":    {{finished, 0}, {0, 1}},
	} {
		f := New(small)
		for i, a := range arrivals {
			if _, _, err := f.Receive(a.imm, a.length); errors.Is(err, ErrViolation) != (i == len(arrivals)-1) {
				t.Errorf("%s, message %d: %v", name, i, err)
			}
		}
	}
}

// FuzzReceive lets a peer send anything to a side that writes and reads all it can.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 10, 5, 0, 0x40, 0, 3, 13, 0, 0, 0x48, 0})
	f.Fuzz(func(t *testing.T, b []byte) {
		s := New(small)
		s.MayLeave = true
		var written, freed, consumed uint64
		for ; len(b) >= 5; b = b[5:] {
			written = freed + uint64(small.Window)
			for w, ok := s.Next(written, consumed); ok; w, ok = s.Next(written, consumed) {
				if int(w.Position)%small.Window+w.Len > small.Window || s.credits < 0 {
					t.Fatalf("posted %+v with %d credits", w, s.credits)
				}
				s.Completed(w.ID)
			}
			arrived, more, err := s.Receive(binary.LittleEndian.Uint32(b), int(b[4]))
			if err != nil {
				return
			}
			consumed, freed = consumed+uint64(arrived), freed+uint64(more)
			if arrived < 0 || arrived > small.Window || more < 0 || freed > s.sent {
				t.Fatalf("%d bytes arrived and %d were freed", arrived, more)
			}
		}
	})
}
