package grpcdirect

import (
	"bytes"
	"math"
	"testing"
	"testing/iotest"
)

func TestStreamNumbersWrapRound(t *testing.T) {
	s := &clientSession{lastID: math.MaxUint32 - 1}
	s.streams = map[uint32]*stream{1: {}}
	if last, next := s.newID(), s.newID(); last != math.MaxUint32 || next != 2 {
		t.Errorf("got %d and %d, want the largest number and then 2", last, next)
	}
}

func TestRoomFollowsTheBytesThatHaveCome(t *testing.T) {
	const total = 5_000_001
	input := bytes.Repeat([]byte("0123456789"), total/10+1)[:total]
	var r reader
	r.init(iotest.HalfReader(bytes.NewReader(input[100:])), input[:100])
	b := newBlock(0)
	for n := 1; len(b.data) < total; n *= 3 {
		var err error
		if b, err = r.appendTo(b, min(n, total-len(b.data)), total); err != nil || cap(b.data) > max(16*len(b.data), 512) {
			t.Fatalf("room for %d bytes after %d: %v", cap(b.data), len(b.data), err)
		}
	}
	if !bytes.Equal(b.data, input) {
		t.Error("the bytes were altered")
	}
}
