//go:build linux

// Package shm is the link between two processes on one host: both map one
// sealed memory file that holds the two rings, and keep a Unix socket between
// them to wake each other and to learn of each other's death.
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
//	0     the claim at 0, the listener's feature bits at 4 and a token at 8
//	1, 2  the dialer's flags and the listener's, see [flags]
//	3, 4  the cursors of the dialer's send ring and of the listener's
const headerSlots = 5

// A role is one end of the connection.
type role int

const (
	dialer role = iota
	listener
)

func (r role) peer() role { return 1 - r }

// The claim settles a dial that times out just as it is accepted: each end
// changes it from pending, and only one can.
const (
	claimPending   = 0
	claimAbandoned = 1
	claimAccepted  = 1 << 16 // plus the dialer's port
)

// flags is what one end tells the other outside the rings. They change rarely,
// so they stay in both cores' caches.
type flags struct {
	end *atomic.Uint32 // a stream.End
	// asleep is set, per direction, by an end that wants a wake-up, and
	// cleared by the peer that sends one.
	asleep [2]*atomic.Uint32
	seat   *atomic.Uint32 // see [wait.Seats]
	// abortive is set by an end whose death must look like a reset.
	abortive *atomic.Uint32
}

// geometry is the shape of a file.
type geometry struct{ ring, slot int }

func (g geometry) valid() bool {
	page := os.Getpagesize()
	return g.ring >= max(MinRing, page) && g.ring <= MaxRing && g.ring&(g.ring-1) == 0 &&
		g.slot >= 64 && g.slot%64 == 0 && g.slot <= page/headerSlots
}

func (g geometry) fileSize() int { return os.Getpagesize() + 2*g.ring }

// A segment is a mapped file.
type segment struct {
	geometry
	mapping *mmap.Mapping
	bytes   []byte
}

// strictMemory reports that the host does not overcommit. There a first touch
// of a shared page can fail with SIGBUS, so pages are allocated at once and kept.
var strictMemory = sync.OnceValue(func() bool { return hostnet.Sysctl("vm/overcommit_memory", 0)[0] == 2 })

func mapSegment(f *mmap.File, g geometry) (*segment, error) {
	if err := hostnet.CheckMappings(); err != nil {
		return nil, err
	}
	if strictMemory() {
		if err := f.Allocate(); err != nil {
			return nil, err
		}
	}
	m, err := f.Mirror(os.Getpagesize(), g.ring)
	if err != nil {
		return nil, err
	}
	return &segment{geometry: g, mapping: m, bytes: m.Bytes()}, nil
}

func (s *segment) claim() *atomic.Uint32 { return word(s.bytes) }

func (s *segment) token() *atomic.Uint32 { return word(s.bytes[8:]) }

func (s *segment) flags(r role) flags {
	b := s.bytes[(1+int(r))*s.slot:]
	return flags{end: word(b), asleep: [2]*atomic.Uint32{word(b[4:]), word(b[8:])}, seat: word(b[12:]), abortive: word(b[16:])}
}

// sendRing returns the ring that r writes.
func (s *segment) sendRing(r role) ring.Memory {
	return ring.Memory{
		Cursors:  s.bytes[(3+int(r))*s.slot:][:s.slot],
		Data:     s.bytes[os.Getpagesize()+2*int(r)*s.ring:][:2*s.ring],
		Size:     s.ring,
		Mirrored: true,
		Rewinds:  true,
	}
}

func (s *segment) rings(r role) (*ring.Reader, *ring.Writer, error) {
	receive, readErr := ring.NewReader(s.sendRing(r.peer()))
	send, writeErr := ring.NewWriter(s.sendRing(r))
	return receive, send, errors.Join(readErr, writeErr)
}
