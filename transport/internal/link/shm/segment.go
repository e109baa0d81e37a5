//go:build linux

// Package shm is the link between two processes on one host. Both map one
// sealed memory file that holds the two rings. They keep a Unix socket between
// them, to wake each other and to learn of each other's exit.
//
// The peer can write anywhere in the file at any time. Nothing read from it
// is used as an address or a length before it has been checked.
package shm

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/ring"
	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/link"
)

// The sizes of a ring.
const (
	DefaultRing = 1 << 20 // half as much stays in some cores' own cache, where the peer reads it a quarter slower
	MinRing     = 32 << 10
	MaxRing     = 64 << 20
)

// The file is one page of header, the dialer's send ring and the listener's.
// The header is a row of slots, each as long as a ring's cursors:
//
//	0     the claim of the first release's handshake
//	1, 2  the dialer's flags and the listener's, see [flags]
//	3, 4  the cursors of the dialer's send ring and of the listener's
const headerSlots = 5

// A role is one end of a lane.
type role int

const (
	dialer role = iota
	listener
)

func (r role) peer() role { return 1 - r }

// flags is what one end tells the other outside the rings. All but lent change
// rarely, so they stay in both cores' caches.
type flags struct {
	end *atomic.Uint32 // a link.End
	// asleep is set, per direction, by an end that wants a wake-up, and
	// cleared by the peer that sends one.
	asleep [2]*atomic.Uint32
	cpu    *atomic.Uint32 // see [wait.Seats]
	// abortive is set by an end whose exit must look like a reset.
	abortive *atomic.Uint32
	ready    *atomic.Uint32 // set once the end's stream has the lane
	// final is 1 more than the position up to which the reader takes this end's
	// send ring, or 0. Whichever end leaves first sets it, by compare-and-swap.
	final *atomic.Uint64
	// lent is the position up to which this end's program has peeked. The peer
	// loads it only after this end's exit.
	lent *atomic.Uint64
}

// Geometry is the shape of a file.
type Geometry struct{ Ring, Slot int }

// NewGeometry returns this host's best shape for rings of a size, or of the default size for 0.
func NewGeometry(size int) Geometry {
	if size == 0 {
		size = DefaultRing
	}
	return Geometry{Ring: max(size, os.Getpagesize()), Slot: min(ring.CursorsSize(), 512)}
}

// Valid reports whether a peer's geometry is one that can be mapped.
func (g Geometry) Valid() bool {
	page := os.Getpagesize()
	return g.Ring >= max(MinRing, page) && g.Ring <= MaxRing && g.Ring&(g.Ring-1) == 0 &&
		g.Slot >= 64 && g.Slot%64 == 0 && g.Slot <= page/headerSlots
}

// FileSize returns the size of the memory file.
func (g Geometry) FileSize() int { return os.Getpagesize() + 2*g.Ring }

// Cost returns what one end of a lane takes from its process. Each ring is mapped twice.
func Cost(size int) link.Cost {
	file := int64(Geometry{Ring: size}.FileSize())
	return link.Cost{Descriptors: 1, Mappings: 3, Address: file + 2*int64(size), Resident: file}
}

// A segment is a mapped file.
type segment struct {
	Geometry
	mapping *mmap.Mapping
	bytes   []byte
}

// strictMemory reports that the host does not overcommit. There a first touch
// of a shared page can fail with SIGBUS, so pages are allocated at once and kept.
var strictMemory = sync.OnceValue(func() bool { return hostnet.Sysctl("vm/overcommit_memory", 0)[0] == 2 })

// mapSegment maps a file of the geometry's size.
func mapSegment(f *mmap.File, g Geometry) (*segment, error) {
	if strictMemory() {
		if err := f.Allocate(); err != nil {
			return nil, err
		}
	}
	m, err := f.Mirror(os.Getpagesize(), g.Ring)
	if err != nil {
		return nil, err
	}
	return &segment{Geometry: g, mapping: m, bytes: m.Bytes()}, nil
}

func (s *segment) flags(r role) flags {
	b := s.bytes[(1+int(r))*s.Slot:]
	return flags{
		end: word(b), asleep: [2]*atomic.Uint32{word(b[4:]), word(b[8:])}, cpu: word(b[12:]), abortive: word(b[16:]),
		ready: word(b[20:]), final: wideWord(b[24:]), lent: wideWord(b[s.Slot/2:]),
	}
}

// sendRing returns the ring that r writes.
func (s *segment) sendRing(r role) ring.Memory {
	return ring.Memory{
		Cursors:  s.bytes[(3+int(r))*s.Slot:][:s.Slot],
		Data:     s.bytes[os.Getpagesize()+2*int(r)*s.Ring:][:2*s.Ring],
		Size:     s.Ring,
		Mirrored: true,
		Rewinds:  true,
	}
}

func (s *segment) rings(r role) (*ring.Reader, *ring.Writer, error) {
	receive, readErr := ring.NewReader(s.sendRing(r.peer()))
	send, writeErr := ring.NewWriter(s.sendRing(r))
	return receive, send, errors.Join(readErr, writeErr)
}
