// Package flow is the protocol of the RDMA stream, apart from any device: it
// decides which write to post next and interprets the writes that arrive.
//
// Each side copies its send ring into the peer's receive ring at the same
// positions. A write's immediate, which uses up one of the peer's receives,
// announces it and returns credits. Three things are counted apart: bytes of
// the peer's ring, the peer's receives, and our own send slots. Bytes that
// lack a receive or a slot stay in the send ring and leave together later.
//
// Credits can always be sent, even with both directions full. Data leaves the
// last two receives alone, so whoever hears first can answer. From then on a
// grant is always under way or possible: every message returns all the
// receives that are owed, and one that returns any leaves its recipient with a
// credit to spend and a receive to return. Two more receives, outside the
// count, are kept for end markers, so closing never waits for the peer's program.
package flow

import (
	"errors"
	"fmt"
)

// The limits of a [Config].
const (
	MaxWindow   = 4 << 20
	MinReceives = 4
	MaxReceives = 255
	// EndReceives is how many receives a side posts beyond those that it grants.
	EndReceives = 2
)

// creditReceives is how many of the peer's receives data may not use.
const creditReceives = 2

// An immediate has its kind in the top two bits.
//
//	kindData   8 bits of receives returned, 22 bits of ring bytes returned
//	kindEnd    3 bits of [End], the low 27 bits of the stream's length
//	kindLeave  the same as kindEnd, and the end also includes Leaving
//
// The length of a kindData write, which may be 0, is the bytes that it adds.
const (
	kindShift     = 30
	kindData      = 0
	kindEnd       = 1
	kindLeave     = 2
	receivesShift = 22
	bytesMask     = 1<<receivesShift - 1
	endShift      = 27
	lengthMask    = 1<<endShift - 1
)

// End is the set of ways in which a side has ended, with the values of package link.
type End uint32

// The ends.
const (
	Finished End = 1 << iota // no more bytes follow
	Closed                   // and none will be read
	Reset                    // the side gave up
	Leaving                  // the side carries on without the lane

	endBits = Finished | Closed | Reset // those that an immediate has room for
)

// ErrViolation reports a peer that broke the protocol.
var ErrViolation = errors.New("the peer broke the stream protocol (it is faulty or hostile)")

// Config is what the two sides have agreed on.
type Config struct {
	Window       int    // the smaller of the two ring sizes, a power of two
	Receives     int    // granted to the peer at the start
	PeerReceives int    // granted by the peer at the start
	Slots        int    // of our send queue, at least 2
	Start        uint64 // the first position of every counter

	// MayLeave says that the peer knows the Leaving end. The first release does not.
	MayLeave bool
	// LocalCompletions says that a write completes when it has left this host, as
	// on iWARP. Only a fence then shows that the peer has it.
	LocalCompletions bool
}

// A Write is a work request to post. It never crosses the end of either ring.
type Write struct {
	ID       uint64 // for Completed
	Position uint64
	Len      int
	Imm      uint32
	HasImm   bool
	Signaled bool
	// Fence asks for an empty request that completes only when the peer's device
	// has everything posted before it.
	Fence bool
}

// A Flow is one side's state. Positions count bytes, and may wrap.
type Flow struct {
	Config

	sent    uint64 // posted to the peer's ring
	freed   uint64 // of those, consumed by the peer
	credits int    // receives of the peer's that we may use
	ending  End    // asked for
	ended   End    // posted

	arrived  uint64 // announced by the peer
	returned uint64 // of those, reported as consumed
	owed     int    // receives used by the peer and not yet returned
	hurried  bool   // the peer is waiting to learn what has been consumed
	peer     End

	posted, signaled, completed uint64 // work requests

	answered   uint64 // the last of them that is known to have reached the peer
	fence      uint64 // the last fence
	wantsFence bool
	receipt    uint64 // the request whose completion shows that the peer has the last marker
	lacksFence bool   // that request is a fence, which is not posted yet
}

// New returns the state at the start of a connection.
func New(c Config) Flow {
	s := c.Start
	return Flow{
		Config: c, credits: c.PeerReceives, sent: s, freed: s, arrived: s, returned: s,
		posted: s, signaled: s, completed: s, answered: s, fence: s,
	}
}

// Next returns the next write, given the positions that the application has
// written and consumed up to. The caller must have reposted every receive that
// it passed to Receive.
func (f *Flow) Next(written, consumed uint64) (w Write, ok bool) {
	if !f.hasSlot() {
		return w, false
	}
	w.Position = f.sent
	switch {
	case written != f.sent && !f.stopped() && (f.credits > creditReceives || f.ending != 0):
		w.Len = int(min(written-f.sent, uint64(f.Window)-f.sent&uint64(f.Window-1)))
		f.sent += uint64(w.Len)
		// Without a receive to spare, the end marker announces these bytes.
		if f.ending == 0 {
			w.Imm, w.HasImm = f.grant(consumed), true
		}
	case f.ending != f.ended && !f.stopped():
		f.ended = f.ending
		w.Imm, w.HasImm, w.Signaled = f.marker(), true, true
		f.receipt, f.lacksFence = f.posted+1, f.LocalCompletions
	case f.lacksFence || f.wantsFence:
		w.Fence, w.Signaled = true, true
		f.fence = f.posted + 1
		if f.lacksFence {
			f.receipt = f.fence
		}
		f.lacksFence, f.wantsFence = false, false
	case f.owesCredit(consumed) && f.credits > 0:
		w.Imm, w.HasImm = f.grant(consumed), true
	default:
		return w, false
	}
	// A slot is freed only by a completion, so a full queue must hold a signalled request.
	w.Signaled = w.Signaled || f.posted+1-f.signaled >= uint64(f.Slots/2)
	w.ID = f.post(w.Signaled)
	return w, true
}

func (f *Flow) marker() uint32 {
	kind := uint32(kindEnd)
	if f.ended&Leaving != 0 {
		kind = kindLeave
	}
	return kind<<kindShift | uint32(f.ended&endBits)<<endShift | uint32(f.sent)&lengthMask
}

func (f *Flow) hasSlot() bool { return f.posted-f.completed < uint64(f.Slots) }

// stopped reports whether either side has closed, so that no more bytes or markers are sent.
func (f *Flow) stopped() bool { return (f.peer|f.ended)&Closed != 0 }

func (f *Flow) post(signaled bool) uint64 {
	if f.posted++; signaled {
		f.signaled = f.posted
	}
	return f.posted
}

// Claim takes a send slot for an unsignalled request of the caller's own, which
// uses none of the counted receives. A fence must follow.
func (f *Flow) Claim() (id uint64, ok bool) {
	if !f.hasSlot() {
		return 0, false
	}
	return f.post(false), true
}

// Fence asks for a fence after all that has been posted.
func (f *Flow) Fence() { f.wantsFence = true }

// Fencing reports whether a fence has been asked for and has not completed.
func (f *Flow) Fencing() bool { return f.wantsFence || !f.done(f.fence) }

// Acknowledged reports whether all that was posted is known to have reached the peer.
func (f *Flow) Acknowledged() bool {
	return f.answered == f.posted || f.credits == f.PeerReceives && f.ending == 0 // the peer has returned every receive
}

// grant spends a credit on an immediate that returns what is owed. The field for
// bytes is one short of the largest window, so a byte may be left for the next.
func (f *Flow) grant(consumed uint64) uint32 {
	bytes := min(consumed-f.returned, bytesMask)
	imm := kindData<<kindShift | uint32(f.owed)<<receivesShift | uint32(bytes)
	f.credits--
	f.owed = 0
	f.returned += bytes
	f.hurried = f.hurried && f.returned != consumed
	return imm
}

// Hurry makes the bytes consumed so far worth a message of their own, however
// few they are, and even if a side has closed.
func (f *Flow) Hurry(consumed uint64) { f.hurried = consumed != f.returned }

// owesCredit reports whether credits are worth a message of their own.
func (f *Flow) owesCredit(consumed uint64) bool {
	if f.hurried || f.stopped() {
		return f.hurried
	}
	if f.owed >= f.Receives/2 {
		return true
	}
	half := uint64(f.Window / 2)
	bytes, unread := consumed-f.returned, f.arrived-consumed
	// Loans reach half a window. A writer may be waiting for that much room
	// while its reader waits for that many bytes.
	return bytes > 0 && f.peer == 0 && (bytes >= half/2 || unread < half && unread+bytes > half)
}

// Pending reports whether a completion could give Next something to return or
// change Delivered, so that the caller must watch for one even while the
// application is away.
func (f *Flow) Pending(written, consumed uint64) bool {
	return written != f.sent && !f.stopped() || f.ending != 0 && !f.Delivered() || f.owesCredit(consumed)
}

// Receive takes the peer's next immediate and the length of its write. It
// returns how many bytes have been added to the receive ring and how many of
// the send ring are free again. After an error the connection is over.
func (f *Flow) Receive(imm uint32, length int) (arrived, freed int, err error) {
	switch kind := imm >> kindShift; {
	case kind == kindData:
		receives := int(imm >> receivesShift & MaxReceives)
		if arrived, freed = length, int(imm&bytesMask); uint64(freed) > f.sent-f.freed || f.credits+receives > f.PeerReceives {
			return 0, 0, violation("it returned credits that it was never given")
		}
		if f.owed == f.Receives {
			return 0, 0, violation("it sent without a credit")
		}
		f.credits += receives
		f.freed += uint64(freed)
		f.owed++
	case kind == kindEnd, kind == kindLeave && f.MayLeave:
		end := End(imm>>endShift) & endBits
		if kind == kindLeave {
			end |= Leaving
		}
		arrived = int((imm - uint32(f.arrived)) & lengthMask)
		if end&(Finished|Closed|Leaving) == 0 || end&f.peer != f.peer || end == f.peer {
			return 0, 0, violation("it sent an end marker that ends nothing")
		}
		if err := f.arrive(arrived); err != nil {
			return 0, 0, err
		}
		f.peer = end
		return arrived, 0, nil
	default:
		return 0, 0, violation("it sent a message of an unknown kind")
	}
	if err := f.arrive(arrived); err != nil {
		return 0, 0, err
	}
	return arrived, freed, nil
}

func (f *Flow) arrive(n int) error {
	if n > 0 && f.peer != 0 {
		return violation("it wrote after its end")
	}
	if uint64(n) > uint64(f.Window)-(f.arrived-f.returned) {
		return violation("it overran the ring")
	}
	f.arrived += uint64(n)
	return nil
}

func violation(what string) error { return fmt.Errorf("%w: %s", ErrViolation, what) }

// Completed takes the ID of a signalled write that has succeeded. Writes
// complete in order, so all before it have too.
func (f *Flow) Completed(id uint64) {
	f.completed = id
	if !f.LocalCompletions {
		f.answered = id
	}
}

// Answered takes the ID of a fence that has succeeded, with LocalCompletions.
// Later writes may have completed already.
func (f *Flow) Answered(id uint64) {
	f.answered = id
	if f.posted-id < f.posted-f.completed {
		f.completed = id
	}
}

// done reports whether the request with this ID is known to have reached the peer.
func (f *Flow) done(id uint64) bool { return f.posted-id >= f.posted-f.answered }

// End adds to how this side has ended: Finished, or anything with Closed or
// Leaving, or the one and then the other. The marker follows all that was written.
func (f *Flow) End(end End) {
	if f.ending&(Closed|Leaving) == 0 {
		f.ending |= end
	}
}

// Peer returns how the peer has ended.
func (f *Flow) Peer() End { return f.peer }

// Delivered reports whether the peer's device has our last end marker, and so
// every byte before it, or the peer has closed and wants neither.
func (f *Flow) Delivered() bool {
	return f.ending != 0 && (f.peer&Closed != 0 || f.ended == f.ending && !f.lacksFence && f.done(f.receipt))
}

// Credited returns the position up to which the peer has reported our bytes as consumed.
func (f *Flow) Credited() uint64 { return f.freed }

// Uncredited reports whether bytes have been posted past that position.
func (f *Flow) Uncredited() bool { return f.sent != f.freed }

// Receiving reports whether the peer has sent bytes and may send more.
func (f *Flow) Receiving() bool { return f.arrived != f.Start && f.peer == 0 }
