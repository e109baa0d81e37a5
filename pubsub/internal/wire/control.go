package wire

// This file holds what was added to version 1 after the first release, which
// ignores all of it.

// Report is what a subscriber says of itself, after the body of a Nak or a Join. A
// Nak without ranges carries a report alone.
type Report struct {
	Subscriber uint64 // random, and new for each subscriber
	Cookie     uint64 // from the publisher's last Challenge, or 0
	Next       uint64 // the subscriber needs no datagram before this
	Message    uint64 // how many messages it has returned or passed over
	Progress   uint64 // grows while the program is reading
	Flags      ReportFlags
}

// ReportFlags qualify a Report. Unknown ones are ignored.
type ReportFlags uint8

// The flags of a Report.
const (
	Lossless ReportFlags = 1 << iota // wait for this subscriber
	Replay                           // answer this Join with the oldest datagram held
	Hello                            // the subscriber does not hear the publisher, and wants a Status
	Leaving                          // the subscriber is closing
)

const reportSize = 41

// Append appends the report to a Nak or a Join.
func (r *Report) Append(b []byte) []byte {
	for _, word := range [...]uint64{r.Subscriber, r.Cookie, r.Next, r.Message, r.Progress} {
		b = be.AppendUint64(b, word)
	}
	return append(b, byte(r.Flags))
}

// Report returns the report in a Nak or a Join, if there is one.
func (d *Datagram) Report() (r Report, ok bool) {
	b := d.Body
	if d.Kind == Nak {
		b = b[int(d.Count)*rangeSize:]
	}
	if len(b) < reportSize {
		return r, false
	}
	return Report{
		Subscriber: be.Uint64(b), Cookie: be.Uint64(b[8:]), Next: be.Uint64(b[16:]),
		Message: be.Uint64(b[24:]), Progress: be.Uint64(b[32:]), Flags: ReportFlags(b[40]),
	}, true
}

const challengeSize = 16 // less than reportSize, so that an answer is shorter than its request

// AppendChallenge appends the body of a Challenge.
func AppendChallenge(b []byte, subscriber, cookie uint64) []byte {
	return be.AppendUint64(be.AppendUint64(b, subscriber), cookie)
}

// Challenge returns whom a Challenge is for, and the cookie to send back.
func (d *Datagram) Challenge() (subscriber, cookie uint64) {
	return be.Uint64(d.Body), be.Uint64(d.Body[8:])
}

const (
	// PartSize is how much of a body each Part but the last carries. A whole Part
	// has less than 512 bytes.
	PartSize   = 448
	partHeader = 4
)

// Parts returns how many Parts carry d.
func (d *Datagram) Parts() int { return (len(d.Body) + PartSize - 1) / PartSize }

// AppendPart builds Part number i of d, a Messages or a Fragment, in the empty b.
func (d *Datagram) AppendPart(b []byte, i int) []byte {
	h := d.Header
	h.Kind = Part
	b = be.AppendUint16(append(h.Append(b), byte(d.Kind), byte(i)), uint16(len(d.Body)))
	return append(b, d.Body[i*PartSize:min((i+1)*PartSize, len(d.Body))]...)
}

func validPart(b []byte) bool {
	if len(b) <= partHeader || Kind(b[0]) != Messages && Kind(b[0]) != Fragment {
		return false
	}
	return len(b)-partHeader == min(PartSize, int(be.Uint16(b[2:]))-int(b[1])*PartSize)
}

// A Joiner puts one datagram at a time together from its Parts, which may come in
// any order and from several sendings. The zero value is ready for use.
type Joiner struct {
	whole   Datagram
	have    [256]bool
	missing int
}

// Add takes a Part. If that completes a well-formed datagram, it returns the
// datagram, which is valid until the next call.
func (j *Joiner) Add(part *Datagram) *Datagram {
	w := &j.whole
	kind, i, size := Kind(part.Body[0]), int(part.Body[1]), int(be.Uint16(part.Body[2:]))
	if j.missing == 0 || w.Publisher != part.Publisher || w.Sequence != part.Sequence || len(w.Body) != size {
		w.Body = append(w.Body[:0], make([]byte, size)...)
		j.have, j.missing = [256]bool{}, w.Parts()
	}
	w.Header = part.Header
	w.Kind = kind
	if !j.have[i] {
		copy(w.Body[i*PartSize:], part.Body[partHeader:])
		j.have[i] = true
		j.missing--
	}
	if j.missing > 0 || !w.validBody() {
		return nil
	}
	return w
}
