package wire

import (
	"bytes"
	"encoding/hex"
	"slices"
	"strings"
	"testing"
)

// sample is laid out by hand from the specification, but for its checksum.
func sample(t testing.TB) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(`
		524c5053 00000000 01 01 01 38 0002 0000
		0102030405060708 0000000000000009 000000000000000a 000000000000000b 000000000000000c
		05 d24ec4f1a98c6e5b 01 61 6869
		02 21`), ""))
	if err != nil {
		t.Fatal(err)
	}
	return Seal(b)
}

var sampleHeader = Header{Kind: Messages, Flags: Repair, Count: 2, Publisher: 0x0102030405060708, Sequence: 9, Message: 10, Age: 11, Name: 12}

func TestLayout(t *testing.T) {
	got := Seal(AppendRecord(AppendRecord(sampleHeader.Append(nil), "a", []byte("hi")), "", []byte("!")))
	if !bytes.Equal(got, sample(t)) {
		t.Fatalf("got  %x\nwant %x", got, sample(t))
	}
	if d, err := Parse(got); err != nil || d.Header != sampleHeader {
		t.Fatalf("%+v, %v", d, err)
	}
}

// A later release may lengthen the header and the control bodies, and add flags.
func TestRoomToGrow(t *testing.T) {
	b := slices.Insert(sample(t), HeaderSize, 1, 2, 3, 4)
	b[10], b[11], b[14] = 0xf0, HeaderSize+4, 0xff
	if d, err := Parse(Seal(b)); err != nil || !bytes.Equal(d.Body, sample(t)[HeaderSize:]) {
		t.Errorf("longer header: %+v, %v", d, err)
	}
	for _, kind := range []Kind{Status, Nak, Join, Start} {
		if _, err := Parse(Seal(append((&Header{Kind: kind}).Append(nil), make([]byte, 30)...))); err != nil {
			t.Errorf("longer body of kind %d: %v", kind, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample(f))
	piece, _ := AppendPiece((&Header{Kind: Fragment}).Append(make([]byte, 0, 90)), "t", make([]byte, 100), 0)
	f.Add(piece)
	whole := View(piece)
	f.Add(whole.AppendPart(nil, 0))
	f.Add(AppendChallenge((&Header{Kind: Challenge}).Append(nil), 1, 2))
	f.Add(new(Report).Append((&Header{Kind: Join}).Append(nil)))
	f.Add(AppendOldest((&Header{Kind: Status, Sequence: 5}).Append(nil), 3))
	f.Add(AppendRange((&Header{Kind: Nak, Count: 1}).Append(nil), 1<<64-1, 3))
	f.Fuzz(func(t *testing.T, b []byte) {
		if len(b) >= 8 {
			b = Seal(bytes.Clone(b))
		}
		d, err := Parse(b)
		if err != nil {
			return
		}
		first, end := d.Span()
		ok := first <= end
		switch d.Kind {
		case Messages:
			for r := (Records{Rest: d.Body}); r.Next(); first++ {
				ok = ok && len(r.Topic.Name) > 0
			}
			ok = ok && first == end
		case Fragment:
			p := d.Piece()
			ok = ok && len(p.Data) > 0 && p.Offset+len(p.Data) <= p.Total && p.Total <= MaxMessage
		case Status:
			ok = ok && d.Oldest() <= d.Sequence
		case Nak:
			for i := range int(d.Count) {
				first, end := d.Range(i)
				ok = ok && first <= end
			}
			_, _ = d.Report()
		case Join:
			_, reported := d.Report()
			ok = ok && reported == (len(d.Body) >= reportSize)
		case Challenge:
			_, _ = d.Challenge()
		case Part:
			whole := new(Joiner).Add(&d)
			ok = ok && (whole == nil || whole.Kind <= Fragment && len(whole.Body) <= PartSize)
		default:
		}
		if !ok {
			t.Fatalf("accepted %+v", d)
		}
	})
}
