package grpcdirect

import (
	"bytes"
	"math"
	"testing"
	"testing/iotest"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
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

func TestRunOfMessagesStopsAtEachRule(t *testing.T) {
	const size, id = 20, 7
	frame := func(h wire.Header) []byte { return append(h.Append(nil), make([]byte, h.Length)...) }
	plain := frame(wire.Header{Length: size, Stream: id, Type: wire.Message})
	for name, c := range map[string]struct {
		rest    []byte // after two plain messages
		allowed int64
		want    int // messages
	}{
		"end of input":   {nil, 1000, 2},
		"half a header":  {plain[:5], 1000, 2},
		"half a message": {plain[:len(plain)-1], 1000, 2},
		"another stream": {frame(wire.Header{Length: size, Stream: id + 1, Type: wire.Message}), 1000, 2},
		"another type":   {frame(wire.Header{Length: size, Stream: id, Type: wire.End}), 1000, 2},
		"too large":      {frame(wire.Header{Length: size + 1, Stream: id, Type: wire.Message}), 1000, 2},
		"no credit":      {plain, 2 * (size + wire.MessageOverhead), 2},
		"last credit":    {bytes.Repeat(plain, 2), 2*(size+wire.MessageOverhead) + 1, 3},
		"last message":   {append(frame(wire.Header{Length: size, Stream: id, Type: wire.Message, Flags: wire.Last}), plain...), 1000, 3},
	} {
		st, input := stream{id: id, maxRecv: size, allowed: c.allowed}, append(bytes.Repeat(plain, 2), c.rest...)
		n, err := st.receiveRun(wire.ParseHeader(input), input)
		if err != nil || n != c.want*len(plain) || !bytes.Equal(st.head.data, input[:n]) {
			t.Errorf("%s: took %d bytes, want %d messages of %d: %v", name, n, c.want, len(plain), err)
		}
		if spent := c.allowed - st.allowed; spent != int64(c.want)*(size+wire.MessageOverhead) {
			t.Errorf("%s: %d messages cost %d bytes of credit", name, c.want, spent)
		}
	}
}
