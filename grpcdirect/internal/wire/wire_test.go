package wire

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"slices"
	"testing"
	"testing/iotest"

	"google.golang.org/grpc/metadata"
)

// TestVersion1 pins the bytes that released peers rely on.
func TestVersion1(t *testing.T) {
	hello := Hello{Version: 1, Window: 2, MaxFields: 3, MaxStreams: 4}
	call, _ := (&Call{"/s/m", "a", "u", "", metadata.Pairs("z", "1", "te", "dropped", "k", "2", "k", "3")}).Append(nil)
	status, _ := (&Status{5, "no", metadata.Pairs("k", "v")}).Append(nil)
	for want, got := range map[string][]byte{
		"000018040000000000f7a0524c0001f7a200000002f7a300000003f7a400000004": bytes.TrimPrefix(hello.Offer(), []byte(Preface)),
		"000018040000000000f7a1524c0001f7a200000002f7a300000003f7a400000004": hello.Answer(),
		"02010000030000000704":                         Header{0x102, 3, End, Released}.Append(nil),
		"042f732f6d0161017500016b0132016b0133017a0131": call,
		"05000000026e6f016b0176":                       status,
		"0102030405060708090a0b0c0d0e010204": {
			byte(Open), byte(Message), byte(Start), byte(Part), byte(CloseSend), byte(Headers), byte(End), byte(Cancel),
			byte(Release), byte(Credit), byte(Ack), byte(Ping), byte(Pong), byte(GoAway), byte(Last), byte(Starved), byte(Released),
		},
	} {
		if hex.EncodeToString(got) != want {
			t.Errorf("got %x, want %s", got, want)
		}
	}
}

func TestUnusableAnswers(t *testing.T) {
	for _, hello := range []Hello{{Version + 1, 1, 1, 1}, {Version, 0, 1, 1}, {Version, 1, 1, 0}} {
		if _, _, err := ReadAnswer(bytes.NewReader(hello.Answer())); err == nil {
			t.Errorf("%+v was accepted", hello)
		}
	}
}

// FuzzHello checks that a stock peer's bytes are all given back, however they arrive.
func FuzzHello(f *testing.F) {
	hello := Hello{Version, 1, 2, 3}
	f.Add(append(hello.Offer(), "more"...))
	f.Add(hello.Answer())
	f.Add([]byte(Preface + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"))
	f.Add([]byte("GET / HTTP/1.1\r\nHost: example.test\r\n\r\n"))
	f.Fuzz(func(t *testing.T, input []byte) {
		for _, side := range []struct {
			preface string
			kind    uint16
		}{{Preface, settingOffer}, {"", settingAnswer}} {
			r := bytes.NewReader(input)
			h, rest, err := read(r, side.preface, side.kind)
			slow, _, slowErr := read(iotest.OneByteReader(bytes.NewReader(input)), side.preface, side.kind)
			if h != slow || (err == nil) != (slowErr == nil) {
				t.Fatalf("%+v, %v at once, but %+v, %v byte by byte", h, err, slow, slowErr)
			}
			left := slices.Concat(rest, input[len(input)-r.Len():])
			if err == nil && (!bytes.HasSuffix(input, left) || (len(left) == len(input)) != (h.Version == 0)) {
				t.Fatalf("%+v leaves %x", h, left)
			}
		}
	})
}

// FuzzFrame checks that whatever parses stays within the limit, and survives being encoded again.
func FuzzFrame(f *testing.F) {
	const limit = 200
	md := metadata.Pairs("k", "v", "k", "", "x-bin", "\x00")
	call, _ := (&Call{"/s/m", "a", "u", "json", md}).Append(make([]byte, TimeoutSize))
	status, _ := (&Status{5, "no", md}).Append(nil)
	headers, _ := AppendMetadata(nil, md)
	for kind, payload := range map[Type][]byte{Open: call, End: status, Headers: headers} {
		f.Add(append(Header{uint32(len(payload)), 1, kind, 0}.Append(nil), payload...))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		if len(input) < HeaderSize {
			return
		}
		h, payload := ParseHeader(input), input[HeaderSize:]
		if !bytes.Equal(h.Append(nil), input[:HeaderSize]) {
			t.Fatalf("%+v is encoded differently", h)
		}
		if h.Length = uint32(len(payload)); h.Check(limit) != nil {
			return
		}
		var encoded []byte
		var values int
		same := true
		switch h.Type {
		case Open:
			if c, err := ParseCall(string(payload[TimeoutSize:]), limit); err == nil {
				encoded, values = c.Append(nil)
				again, _ := ParseCall(string(encoded), limit)
				same = reflect.DeepEqual(c, again) && string(PeekMethod(payload[TimeoutSize:])) == c.Method
			}
		case End:
			if s, err := ParseStatus(payload, limit); err == nil {
				encoded, values = s.Append(nil)
				again, _ := ParseStatus(encoded, limit)
				same = reflect.DeepEqual(s, again)
			}
		case Headers:
			if md, err := ParseMetadata(payload, limit); err == nil {
				encoded, values = AppendMetadata(nil, md)
				again, _ := ParseMetadata(encoded, limit)
				same = reflect.DeepEqual(md, again)
			}
		}
		if !same || Size(encoded, values) > limit+fieldsSlack {
			t.Fatalf("it is encoded again as %x, with %d values", encoded, values)
		}
	})
}
