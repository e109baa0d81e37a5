// Package link is the contract between a stream and the fast links under it.
//
// A lane is a pair of rings on one fast link. Packages shm and rdma make lanes
// and move their bytes; package stream decides which bytes go there.
package link

import (
	"net/netip"
	"sync/atomic"

	"github.com/ringlane/ringlane/ring"
)

// A Kind names a link. The values are public, as transport.Link.
type Kind uint8

// The links.
const (
	TCP Kind = iota
	SHM
	RDMA
	Kinds // how many there are
)

// Names holds the name of each link.
var Names = [Kinds]string{TCP: "tcp", SHM: "shm", RDMA: "rdma"}

// Direction is one half of a stream.
type Direction int

// The directions.
const (
	In Direction = iota
	Out
)

// End is the set of ways in which one side has finished with a lane. All but
// Broken cross between peers, so their values are fixed.
type End uint32

// The ends.
const (
	// Finished means that the side has put its last byte in the lane.
	Finished End = 1 << iota
	// Closed means that its program has closed the connection.
	Closed
	// Reset means that it closed with bytes unread, or with a linger of 0.
	Reset
	// Leaving means that it is giving the lane up, and carries on on the socket.
	// The first release does not know this bit.
	Leaving
	// Broken means that the link failed; [Driver.Err] says how.
	Broken
)

// A Condition is what a caller waits for. Ready must not block.
type Condition = interface{ Ready() bool }

// A Waiter spins for one condition, as package wait describes.
type Waiter interface {
	// Wait reports whether the condition came true without sleeping.
	Wait() bool
	// HangBack pauses briefly, so that a writer's next batch can grow.
	HangBack()
}

// A Route says which way a lane goes.
type Route struct {
	Kind Kind
	Ring int // bytes in each direction

	// These are set on rdma.
	Device        string
	Port          int
	Local, Remote netip.Addr
	TrafficClass  uint8

	// Dir is set on shm if the two ends met in a shared directory.
	Dir string
}

// A Lane is a pair of rings and the driver that connects them to the peer's.
// Both rings lend at least half of their size.
type Lane struct {
	Driver
	Route
	Receive *ring.Reader
	Send    *ring.Writer
	// Chunk is the most bytes to publish at once, so that copying overlaps the peer's work.
	Chunk int
	// Signals may be nil.
	Signals *Signals
}

// Signals are words that tell when a call of the driver would do nothing. A small
// read or write costs so little that those calls would be a good part of it. A
// driver that has signals needs no Poll. They are valid until Free.
type Signals struct {
	// Peer returns 0 while both State and PeerEnd are 0.
	State, PeerEnd *atomic.Uint32
	// Sent does nothing while PeerAsleep[In] is 0, nor Consumed while PeerAsleep[Out] is.
	PeerAsleep [2]*atomic.Uint32
}

// A Driver makes the bytes of one lane's send ring appear in the peer's receive
// ring. Its methods may be called concurrently, also after Stop. Only Interrupt,
// Err, Stop and Locked may be called after Free.
type Driver interface {
	// Start names the function that the driver calls when the first bytes
	// arrive, when Peer or Delivered changes, and after Watch. The driver holds
	// no lock during the call and is not inside one of its own methods. A change
	// that came before Start is reported too, and spare calls do no harm. On shm
	// a change of Peer is reported only once the peer has stopped the lane.
	Start(changed func())
	// PeerReady reports whether the peer is ready for the first bytes.
	PeerReady() bool

	// Poll updates the rings and Peer with whatever has arrived.
	Poll()
	// Sent follows each publication in the send ring.
	Sent()
	// Consumed follows each release in the receive ring. To avoid deadlock it
	// returns credit before the reader blocks: the writer may be waiting for
	// up to half a ring of room.
	Consumed()
	// Hurry tells the peer at once how much has been consumed.
	Hurry()
	// Watch asks for one call of changed at the next arrival, though nobody
	// polls or sleeps. If a reader is asleep, waking that may be all it does.
	Watch()

	// Waiter returns a waiter that is valid until Free.
	Waiter(c Condition) Waiter
	// Sleep asks to be woken, checks c again, and parks unless it is ready.
	// It may return early. One goroutine per direction calls it.
	Sleep(d Direction, c Condition)
	// Interrupt makes Sleep check its condition again.
	Interrupt(d Direction)

	// Peer returns how the peer has ended. If that includes Finished, all its
	// bytes are in the receive ring.
	Peer() End
	// Err returns why the lane is Broken.
	Err() error
	// Shut sends an end marker after all that was published: Finished, an end
	// that includes Closed or Leaving, or the one and then the other. It never
	// waits, and the marker leaves without help from the peer's program.
	Shut(End)
	// Delivered reports whether the peer's memory has the last marker that Shut
	// sent, and so every byte before it. It keeps its value after Stop.
	Delivered() bool
	// Confirmed returns the position in the send ring up to which the peer's
	// process is certain to find the bytes, whatever happens to the link. On
	// rdma that is the last credit. Call it after Stop, or once Delivered.
	Confirmed() uint64

	// Stop takes in what has arrived and ends all traffic: the peer's Peer
	// changes, and ours includes Broken. Sleepers wake. It does not wait, and
	// calls released once the lane's descriptors and pinned memory are gone.
	// A driver that breaks releases them by itself. Only the first call counts.
	Stop(released func())
	// Locked returns how many bytes the lane has pinned.
	Locked() int
	// Free releases the rings' memory, after Stop. The pages under each slice of
	// lent keep their contents until the function at the same index is called.
	Free(lent [2][]byte) (release [2]func())
}

// Shared is a driver whose rings are memory that both processes map, so that a
// byte is with the peer as soon as it is published.
type Shared interface {
	Driver
	// Populate announces a long write, of which n bytes are left, so that the send ring
	// can get its pages together. The caller must be the ring's only writer.
	Populate(n int)
	// Trim gives back the pages of the send ring that hold no unread byte. The
	// caller must be the ring's only writer, with no reservation open.
	Trim()
	// Lent tells the peer that the program has peeked at the receive ring up to a
	// position. If this process exits, those bytes do not count as unread.
	Lent(position uint64)
	// ResetOnDeath says whether the peer must see a reset if this process exits.
	ResetOnDeath(reset bool)
}

// A Cost is what a lane takes from its process.
type Cost struct {
	Locked      int64 // bytes pinned, queues included
	Descriptors int64
	Mappings    int64
	Address     int64 // bytes of address space
	Resident    int64 // bytes of memory, with both rings full
}
